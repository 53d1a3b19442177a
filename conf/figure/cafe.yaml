# Every figure of Jin et al., CAFE.
figures: [cafe_baselines, cafe_table5, cafe_table6, cafe_batch, cafe_fig8, cafe_large]

# Every figure.
figures: [ets_table1, ets_fig1, ets_fig2, ets_fig3, ets_fig4, ets_fig5, ets_fig6, ets_fig7, ets_fig8, ets_fig9, ets_theory, ets_protocol,
  cafe_baselines, cafe_table5, cafe_table6, cafe_batch, cafe_fig8, cafe_large, leakage_defenses, inference_labels, inference_features, robustness,
  backdoor_defenses]

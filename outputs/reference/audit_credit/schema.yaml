# How each column is read. Edit this file and give it back as dataset.schema=FILE.
# role: label, id, group, feature or left out. type: number, date, time or category.
# Delete a column's categories, or its mean, to have it fitted again.
version: 1
header: true
class_titles:
  '0': no default
  '1': default
columns:
- name: default payment next month
  role: label
  type: category
  reason: as published
  any_case: true
  categories:
  - '0'
  - '1'
- name: LIMIT_BAL
  role: feature
  type: number
  reason: as published
  party: profile
  mean: 168630.76
  spread: 130620.0453085214
  fill: 168630.76
  low: 10000.0
  high: 800000.0
  whole: true
- name: SEX
  role: feature
  type: number
  reason: as published
  party: profile
  mean: 1.6067777777777779
  spread: 0.4884654605730476
  fill: 1.6067777777777779
  low: 1.0
  high: 2.0
  whole: true
- name: EDUCATION
  role: feature
  type: number
  reason: as published
  party: profile
  mean: 1.8505555555555555
  spread: 0.7874005914133064
  fill: 1.8505555555555555
  low: 0.0
  high: 6.0
  whole: true
- name: MARRIAGE
  role: feature
  type: number
  reason: as published
  party: profile
  mean: 1.5480555555555555
  spread: 0.5223042931963685
  fill: 1.5480555555555555
  low: 0.0
  high: 3.0
  whole: true
- name: AGE
  role: feature
  type: number
  reason: as published
  party: age and recent repayment
  mean: 35.51477777777778
  spread: 9.248753877358324
  fill: 35.51477777777778
  low: 21.0
  high: 75.0
  whole: true
- name: PAY_0
  role: feature
  type: number
  reason: as published
  party: age and recent repayment
  mean: -0.013277777777777777
  spread: 1.1219483700517277
  fill: -0.013277777777777777
  low: -2.0
  high: 8.0
  whole: true
- name: PAY_2
  role: feature
  type: number
  reason: as published
  party: age and recent repayment
  mean: -0.13144444444444445
  spread: 1.19454785598858
  fill: -0.13144444444444445
  low: -2.0
  high: 7.0
  whole: true
- name: PAY_3
  role: feature
  type: number
  reason: as published
  party: age and recent repayment
  mean: -0.16477777777777777
  spread: 1.2045116371171418
  fill: -0.16477777777777777
  low: -2.0
  high: 8.0
  whole: true
- name: PAY_4
  role: feature
  type: number
  reason: as published
  party: earlier repayment
  mean: -0.21861111111111112
  spread: 1.178340765600742
  fill: -0.21861111111111112
  low: -2.0
  high: 8.0
  whole: true
- name: PAY_5
  role: feature
  type: number
  reason: as published
  party: earlier repayment
  mean: -0.26644444444444443
  spread: 1.1398375236176925
  fill: -0.26644444444444443
  low: -2.0
  high: 8.0
  whole: true
- name: PAY_6
  role: feature
  type: number
  reason: as published
  party: earlier repayment
  mean: -0.28888888888888886
  spread: 1.1607415679876039
  fill: -0.28888888888888886
  low: -2.0
  high: 8.0
  whole: true
- name: BILL_AMT1
  role: feature
  type: number
  reason: as published
  party: recent bills
  mean: 51283.596666666665
  spread: 74038.31659872166
  fill: 51283.596666666665
  low: -165580.0
  high: 746814.0
  whole: true
- name: BILL_AMT2
  role: feature
  type: number
  reason: as published
  party: recent bills
  mean: 49259.61338888889
  spread: 71376.87541179276
  fill: 49259.61338888889
  low: -67526.0
  high: 671563.0
  whole: true
- name: BILL_AMT3
  role: feature
  type: number
  reason: as published
  party: recent bills
  mean: 47038.63222222222
  spread: 69372.32415682757
  fill: 47038.63222222222
  low: -157264.0
  high: 855086.0
  whole: true
- name: BILL_AMT4
  role: feature
  type: number
  reason: as published
  party: earlier bills
  mean: 43342.28644444444
  spread: 64891.506847034514
  fill: 43342.28644444444
  low: -170000.0
  high: 706864.0
  whole: true
- name: BILL_AMT5
  role: feature
  type: number
  reason: as published
  party: earlier bills
  mean: 40390.837611111114
  spread: 60849.85660082726
  fill: 40390.837611111114
  low: -81334.0
  high: 547880.0
  whole: true
- name: BILL_AMT6
  role: feature
  type: number
  reason: as published
  party: earlier bills
  mean: 38955.48133333334
  spread: 59562.238852119
  fill: 38955.48133333334
  low: -209051.0
  high: 699944.0
  whole: true
- name: PAY_AMT1
  role: feature
  type: number
  reason: as published
  party: recent payments
  mean: 5662.547722222223
  spread: 16696.33776270348
  fill: 5662.547722222223
  low: 0.0
  high: 873552.0
  whole: true
- name: PAY_AMT2
  role: feature
  type: number
  reason: as published
  party: recent payments
  mean: 5888.104388888889
  spread: 22546.61151608282
  fill: 5888.104388888889
  low: 0.0
  high: 1227082.0
  whole: true
- name: PAY_AMT3
  role: feature
  type: number
  reason: as published
  party: recent payments
  mean: 5269.476944444445
  spread: 18438.742890534762
  fill: 5269.476944444445
  low: 0.0
  high: 889043.0
  whole: true
- name: PAY_AMT4
  role: feature
  type: number
  reason: as published
  party: earlier payments
  mean: 4835.529333333333
  spread: 16090.62031452643
  fill: 4835.529333333333
  low: 0.0
  high: 621000.0
  whole: true
- name: PAY_AMT5
  role: feature
  type: number
  reason: as published
  party: earlier payments
  mean: 4775.268444444445
  spread: 14984.827065147667
  fill: 4775.268444444445
  low: 0.0
  high: 426529.0
  whole: true
- name: PAY_AMT6
  role: feature
  type: number
  reason: as published
  party: earlier payments
  mean: 5174.933166666667
  spread: 17651.614893384874
  fill: 5174.933166666667
  low: 0.0
  high: 528666.0
  whole: true

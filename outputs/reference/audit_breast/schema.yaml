# How each column is read. Edit this file and give it back as dataset.schema=FILE.
# role: label, id, group, feature or left out. type: number, date, time or category.
# Delete a column's categories, or its mean, to have it fitted again.
version: 1
header: true
columns:
- name: id
  role: id
  type: text
  reason: in dataset.id
  party: guest
  key: true
- name: y
  role: label
  type: category
  reason: in dataset.label
  party: guest
  any_case: true
  categories:
  - '0'
  - '1'
- name: x0
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: 0.012668008797653955
  spread: 1.030770272126355
  fill: 0.012668008797653955
  low: -1.572003
  high: 4.094189
- name: x1
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: 0.007892398826979483
  spread: 1.001617128448213
  fill: 0.007892398826979483
  low: -2.223994
  high: 3.885905
- name: x2
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: 0.015350334310850438
  spread: 1.0368024155255515
  fill: 0.015350334310850438
  low: -1.571835
  high: 4.287337
- name: x3
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: 0.019051161290322565
  spread: 1.0473476340256134
  fill: 0.019051161290322565
  low: -1.154919
  high: 5.930172
- name: x4
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: -0.0010516217008797355
  spread: 1.0229676635937741
  fill: -0.0010516217008797355
  low: -2.240829
  high: 3.955374
- name: x5
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: -0.014790354838709673
  spread: 0.9812480754990636
  fill: -0.014790354838709673
  low: -1.399158
  high: 5.112877
- name: x6
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: -0.016795422287390026
  spread: 0.9560040427580369
  fill: -0.016795422287390026
  low: -1.305831
  high: 3.995433
- name: x7
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: -0.007793296187683266
  spread: 1.0100121395801314
  fill: -0.007793296187683266
  low: -1.745063
  high: 2.675218
- name: x8
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: -0.01967289149560116
  spread: 1.0297435368873302
  fill: -0.01967289149560116
  low: -2.16096
  high: 6.046041
- name: x9
  role: feature
  type: number
  reason: its cells are numbers
  party: guest
  decimal: point
  mean: 0.0031309413489736216
  spread: 1.0356543937224456
  fill: 0.0031309413489736216
  low: -1.601839
  high: 6.846856
- name: id
  role: id
  type: text
  reason: in dataset.id
  party: host
  key: true
- name: x0
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.010713041055718476
  spread: 1.0332931721966043
  fill: 0.010713041055718476
  low: -1.827998
  high: 3.971288
- name: x1
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.01966737829912024
  spread: 0.9761100234459719
  fill: 0.01966737829912024
  low: -2.229249
  high: 3.320807
- name: x2
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.012729070381231701
  spread: 1.0376928596975445
  fill: 0.012729070381231701
  low: -1.811917
  high: 3.97613
- name: x3
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.017724451612903223
  spread: 1.0518498127561962
  fill: 0.017724451612903223
  low: -1.377937
  high: 5.250529
- name: x4
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.0368065219941349
  spread: 1.0379939631566595
  fill: 0.0368065219941349
  low: -2.40897
  high: 4.770911
- name: x5
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.014034331378299122
  spread: 1.0389534242137417
  fill: 0.014034331378299122
  low: -1.610136
  high: 4.568425
- name: x6
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.018035621700879766
  spread: 1.0172466821391328
  fill: 0.018035621700879766
  low: -1.114873
  high: 4.243589
- name: x7
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.026788929618768314
  spread: 1.052815853189889
  fill: 0.026788929618768314
  low: -1.26182
  high: 3.92793
- name: x8
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.01677770967741935
  spread: 1.0436393059570237
  fill: 0.01677770967741935
  low: -2.744117
  high: 4.484751
- name: x9
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.03378347507331379
  spread: 1.0358311892053653
  fill: 0.03378347507331379
  low: -1.819865
  high: 4.910919
- name: x10
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.06996498533724341
  spread: 1.1334866630380167
  fill: 0.06996498533724341
  low: -1.049457
  high: 8.906909
- name: x11
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.032240941348973595
  spread: 0.9748919894933136
  fill: 0.032240941348973595
  low: -1.554264
  high: 4.860893
- name: x12
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.07409579472140762
  spread: 1.1430644825005811
  fill: 0.07409579472140762
  low: -1.044049
  high: 9.461986
- name: x13
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.06463787390029328
  spread: 1.1699798165688022
  fill: 0.06463787390029328
  low: -0.737829
  high: 11.041842
- name: x14
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.037943049853372435
  spread: 1.0671827551950819
  fill: 0.037943049853372435
  low: -1.458052
  high: 8.029999
- name: x15
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.018099307917888573
  spread: 0.992703735068418
  fill: 0.018099307917888573
  low: -1.298098
  high: 4.198526
- name: x16
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: -0.004356079178885612
  spread: 0.7826986766688692
  fill: -0.004356079178885612
  low: -1.057501
  high: 3.710479
- name: x17
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.023174222873900294
  spread: 0.9911944456901897
  fill: 0.023174222873900294
  low: -1.913447
  high: 4.720928
- name: x18
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.028854360703812316
  spread: 1.0448876910581428
  fill: 0.028854360703812316
  low: -1.53289
  high: 7.071917
- name: x19
  role: feature
  type: number
  reason: its cells are numbers
  party: host
  decimal: point
  mean: 0.019239017595307915
  spread: 0.938023572318194
  fill: 0.019239017595307915
  low: -1.076013
  high: 6.859624

name: ets_table1
title: The six tasks and their clean accuracy
about: >-
  Test accuracy of the paper's architectures. The authors'
  protocol keeps the epoch that is best on the test set, so its accuracies are optimistic.
base: study=evasion protocol=authors model=paper rounds=1 batch_size=1 threat.queries=22 bandit=random
quick: model=paper rounds=1 pool=null threat.queries=22 seed=0
reference: pool=null
every_sweep: {panel: Clean accuracy, measures: [clean_accuracy]}
sweeps:
  - {run: "dataset=credit,fashion_mnist,cifar10,caltech7,imdb seed=0", series: "{dataset}"}
  - {run: "dataset=real_sim model.top=standard,deep,dropout model.seed=range(10) seed=0", quick: model.seed=range(3), reference: dataset.clients=7, series: "Real-sim, {model.top}"}
plots:
  - {measure: clean_accuracy, kind: bars, xlabel: "{panel}"}
table: Task
published:
  Clean accuracy: {"Real-sim, standard": 0.961, "Real-sim, deep": 0.97, "Real-sim, dropout": 0.97}
replicates: 10
claims:
  - {text: Real-sim reaches 96.1%, measure: clean_accuracy, of: {series: "Real-sim, standard"}, above: 0.9605, published: "96.1%"}
  - {text: The deep top reaches 97%, measure: clean_accuracy, of: {series: "Real-sim, deep"}, above: 0.965, published: "97%"}
  - {text: The dropout top reaches 97%, measure: clean_accuracy, of: {series: "Real-sim, dropout"}, above: 0.965, published: "97%"}

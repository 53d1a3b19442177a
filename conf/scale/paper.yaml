# The papers' own settings.
name: paper
variant: paper  # which of a figure's scale-specific overrides apply
studies: {}  # overrides for each study
datasets: {}  # for each study and dataset, unless the figure's variant sets the same key
last: {}  # for each study, whatever the figure says

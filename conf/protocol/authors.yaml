# @package _global_
# As the papers' authors ran them. It picks the second value of each ${by_protocol:STRICT,AUTHORS}.
protocol: authors

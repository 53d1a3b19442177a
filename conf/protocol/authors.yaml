# @package _global_
# As the papers' authors ran them.
# Each by_protocol in conf/ then gives its second value.
protocol: authors

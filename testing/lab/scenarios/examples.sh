# shellcheck shell=bash
# The examples over RDMA: each host runs the first one, and one host runs the trading plant.

hello "rdma://192.0.2.$LAB_HOST:0" | grep -qx 'quotes.ACME 101.25'

((LAB_HOST != 1)) || plant rdma://192.0.2.1:7100 --tick-ms 50 | grep 'the books agree'
barrier traded

"""A made-up log in each tool's format, with the result that it states."""

SAMPLES = {
    "codait": (
        "=== NoWatson_NLP_Benchmark ===\ns,n\n9,1\n=== second ===\ns,n\n8,1\n\n"
        "=== third ===\ns,n\n1.5,1\n2.5,1\n",
        "CodaitNlp_SerialPostProcessing_Microbenchmark",
        2.0,
    ),
    "coremark": (
        "Total ticks : 12\nIterations/Sec   : 100.5\nIterations/Sec   : 200.5\n",
        "iterations_per_sec",
        150.5,
    ),
    "default": ("hello\n", "SimpleValue", 1),
    "fio": (
        """\
  write: IOPS=312k, BW=1219MiB/s (1278MB/s)(1220MiB/1001msec); 0 zone resets
    slat (nsec): min=900, max=12345k, avg=1500.50, stdev=10.00
    clat (msec): min=1, max=3, avg= 2.25, stdev= 0.50
   bw (  MiB/s): min= 1200, max= 1240, per=99.50%, avg=1220.00, stdev= 2.00, samples=2
   iops        : min=311000, max=313000, avg=312000.50, stdev= 9.00, samples=2
  lat (usec)   : 2=99.00%, 4=1.00%
""",
        "iops_avg",
        312000.5,
    ),
    "fmtrain": (
        """\
2024-01-01 00:00:00 Beginning training!
step = 1
trainloss = 4.5
2024-01-01 00:00:05 Writing checkpoint
step = 2
trainloss = 3.5
2024-01-01 00:00:10 Writing final checkpoint
Job Complete!
total_hours = 0.5
""",
        "trainloss",
        3.5,
    ),
    "fmwork": (
        "Tokens per iteration: 8\n\n  s/iter  tokens/s\nAVG 0.5 16.0\nP90 0.8 10.0\nSTD 0.1\n",
        "p90 s/iter",
        0.8,
    ),
    "gloo": (
        "size (B) elements min (us) p50 (us) bandwidth (GB/s) iterations\n"
        "40 10 5 6 0.75 100\n80 20 7 8 0.25 90\n",
        "bandwidth_GBps",
        0.75,
    ),
    "gromacs": (
        "  Core t (s) Wall t (s) (%)\n Time: 80.0 10.0 800.0\n  1h02:03\n"
        " (ns/day) (hour/ns) (ms/step) (Matom*steps/s)\nPerformance: 48.0 0.5 3.6 22.1\n",
        "ns/day",
        48,
    ),
    "iperf3": (
        """\
[  5]   0.00-1.00   sec  50.0 KBytes   410 Kbits/sec                  receiver
[  7]   0.00-1.00   sec  50.0 KBytes   410 Kbits/sec                  receiver
[SUM]   0.00-1.00   sec   101 KBytes   825 Kbits/sec    0             sender
[SUM]   0.00-1.00   sec   100 KBytes   820 Kbits/sec                  receiver
""",
        "receiver_avg_Mbits_ps",
        0.82,
    ),
    "linpack": (
        "T/V N NB P Q Time Gflops ( per GPU)\n-----\nColumn=000000192 Fraction= 1.0%\n"
        "WC0 9000 192 1 2 2.50 1.944e+02 ( 9.72e+01)\nWC0 9000 96 1 2 5.0 9.72e+01\n",
        "Gflops",
        194.4,
    ),
    "megatron": (
        "[Rank 3]: iteration 1/ 2 | lm loss: 9.0E+00 | tokens-per-second-per-gpu: 100.0 |\n"
        "[Rank 3]: iteration 2/ 2 | lm loss: nan | tokens-per-second-per-gpu: 300.0 |\n",
        "tokens-per-second-per-gpu",
        200,
    ),
    "mlperf": (
        "MLPerf Results Summary\n====\nScenario : Server\nCompleted samples per second : 55.5\n\n"
        "Additional Stats\n====\n99.00 percentile latency (ns) : 1200\n\n"
        "Test Parameters Used\n====\ntarget_qps : 60\n",
        "Completed samples per second",
        55.5,
    ),
    "osu": (
        "# OSU MPI-CUDA Allreduce Latency Test v7.3\n# Datatype: MPI_INT.\n"
        "# Size  Avg Latency(us)  Min Latency(us)  Iterations\n"
        "4 2.5 2.0 1000\n1048576 90.5 80.0 100\n",
        "AvgLatency(us)",
        90.5,
    ),
    "stress": (
        """\
stress-ng: metrc: [7] stressor bogo ops real time usr time sys time bogo ops/s bogo ops/s CPU used
stress-ng: metrc: [7]           (secs) (secs) (secs) (real time) (usr+sys time) instance (%) (KB)
stress-ng: metrc: [7] vm            50   2.00   1.00   1.00   25.00   25.00   99.90   2048
stress-ng: metrc: [7] cpu          201   2.00   1.99   0.00  100.50  101.01   99.50   4096
stress-ng: metrc: [7] miscellaneous metrics:
stress-ng: metrc: [7] vm    12.50 nanosecs per page (geometric mean of 1 instances)
""",
        "cpu (real time) bogo ops/s",
        100.5,
    ),
    "sysbench": (
        "Total operations: 2048 ( 1024.50 per second)\n\n20.00 MiB transferred (10.25 MiB/sec)\n",
        "transfered_mib_per_sec",
        10.25,
    ),
    "time": ("real\t1m1.001s\nuser\t0m0.250s\nsys\t0m0.010s\n", "milliseconds", 61001),
    "tpcc": (
        "Audit check 9.2.1.7: FAIL\n_elapsed____tpmC____efc__avg(ms)\n 60.0s 120.5 93.7% 20.1\n",
        "tpmC",
        120.5,
    ),
    r"regex:^took (?P<seconds>\S+) s for (?P<rows>\d+)$": (
        "took 9.5 s for 10\ntook 1.5 s for 20\n",
        "seconds",
        1.5,
    ),
    "jsonl:eval.loss": (
        '{"eval": {"loss": 2.5}}\nINFO {"eval": {"loss": 0.5}, "ok": true}\n{"eval": {"lo\n',
        "eval.loss",
        0.5,
    ),
    "pairs:qps": ("threads=4 retries=2\nqps=10.5, p99=3\nqps = 12.5\n", "qps", 12.5),
}

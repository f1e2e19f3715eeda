# Memory throughput by block size (two scenarios) and by access pattern (two rivals in each).
# Needs `sysbench` on the PATH, and takes about half a minute:
#
#   trimtab apply -f examples/benchmarks/sysbench.yaml --wait
#   trimtab compare sysbench
#   trimtab build sysbench after-upgrade --wait
#   trimtab compare sysbench --fail-on-regression 5%
apiVersion: cpe.cogadvisor.io/v1
kind: Benchmark
metadata:
  name: sysbench
spec:
  benchmarkOperator:
    name: none
  benchmarkSpec: |
    activeDeadlineSeconds: 60
    template:
      spec:
        restartPolicy: Never
        containers:
        - name: sysbench
          image: severalnines/sysbench
          env:
          - name: BLOCK
            value: {{ .block }}
          command:
          - sysbench
          - memory
          - --time=1
          - --memory-block-size=$(BLOCK)
          - --memory-access-mode={{ .access }}
          - run
  parserKey: sysbench
  repetition: 5
  iterationSpec:
    sequential: true
    iterations:
    - name: block
      values: [4K, 1M]
    configurations:
    - name: access
      values: [seq, rnd]

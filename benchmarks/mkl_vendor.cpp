// Preloaded by `make bench-mkl`. torch's MKL runs its AVX-512 code only if these say "Intel", so
// without them an AMD processor shows torch at less than its best.
extern "C" int mkl_serv_intel_cpu() { return 1; }
extern "C" int mkl_serv_intel_cpu_true() { return 1; }

// Preloaded by mkl.py. torch's MKL runs its fastest code only if these say "Intel".
extern "C" int mkl_serv_intel_cpu() { return 1; }
extern "C" int mkl_serv_intel_cpu_true() { return 1; }

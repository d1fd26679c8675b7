/* CPU features and OpenMP, with stand-ins for other processors and for serial builds. */
#ifndef CYLOS_RUNTIME_H
#define CYLOS_RUNTIME_H

#if defined(__x86_64__)
/* These match the flags in setup.py. Every processor with AVX2 also has F16C. */
static int cpu_has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
static int cpu_has_avx512(void) {
    return cpu_has_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl");
}
#else
static int cpu_has_avx2(void) { return 0; }
static int cpu_has_avx512(void) { return 0; }
#endif

#if defined(_OPENMP)
#include <dlfcn.h>
#include <omp.h>
static int openmp_version(void) { return _OPENMP; }
static const char *openmp_library(void) {
    Dl_info info;
    return dladdr((void *)omp_get_max_threads, &info) ? info.dli_fname : "";
}
static int openmp_max_threads(void) { return omp_get_max_threads(); }
static int openmp_processors(void) { return omp_get_num_procs(); }
static void openmp_release_threads(void) { omp_pause_resource_all(omp_pause_soft); }
#else
static int openmp_version(void) { return 0; }
static const char *openmp_library(void) { return ""; }
static int openmp_max_threads(void) { return 1; }
static int openmp_processors(void) { return 1; }
static void openmp_release_threads(void) {}
#endif

#endif

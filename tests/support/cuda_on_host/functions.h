// CUDA's float32 functions, each as far from the correctly rounded result as the CUDA Programming
// Guide allows. The side depends on the argument's bits.
#pragma once

inline bool host_grows(float x) { return __builtin_bit_cast(unsigned, x) * 2654435761u >> 31; }

// Results that are exact, such as exp(0) and log(1), are documented to be so.
inline float host_spoil(float argument, double exact, int ulps) {
    float rounded = exact;
    if (rounded == exact || !isnormal(rounded)) return rounded;
    int bits = __builtin_bit_cast(int, rounded) + (host_grows(argument) ? ulps : -ulps);
    return isnormal(__builtin_bit_cast(float, bits)) ? __builtin_bit_cast(float, bits) : rounded;
}

#define HOST_FUNCTION(name, ulps)                                                  \
    inline float host_##name(float x) { return host_spoil(x, name(double(x)), ulps); } \
    inline double host_##name(double x) { return name(x); }

HOST_FUNCTION(exp, 2)
HOST_FUNCTION(exp2, 2)
HOST_FUNCTION(expm1, 1)
HOST_FUNCTION(log, 1)
HOST_FUNCTION(log1p, 1)
HOST_FUNCTION(tanh, 2)
inline float __fdividef(float a, float b) { return host_spoil(b, double(a) / b, 2); }
inline float rsqrtf(float x) { return host_spoil(x, 1 / sqrt(double(x)), 2); }

// Near 1 its error is absolute.
#define __log2f host_fast_log2
inline float host_fast_log2(float x) {
    if (!(x >= 0.5f && x <= 2)) return host_spoil(x, log2(double(x)), 2);
    return log2(double(x)) + (host_grows(x) ? 0x1p-22 : -0x1p-22);
}

#define exp host_exp
#define exp2 host_exp2
#define expm1 host_expm1
#define log host_log
#define log1p host_log1p
#define tanh host_tanh

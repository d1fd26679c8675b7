// What all the other files build on. A kernel is compiled for one `Element`, the type in which its
// input is stored, which gpu/_source.py defines.

// One call that is not inlined would put the job in memory, and lose the constants in it.
#define INLINE __device__ __forceinline__
// The compiler inlines a lambda by itself, unless it holds most of a long kernel.
#define INLINE_LAMBDA __attribute__((always_inline))

// For each stored float type: its code, and the type that it is computed in.
template <int Code, class Real> struct Float {
    typedef Real real;
    static constexpr bool is_float = true;
    static constexpr int code = Code;
};
template <class T> struct Stored {
    static constexpr bool is_float = false;
};
template <> struct Stored<__half> : Float<FLOAT16, float> {};
template <> struct Stored<__nv_bfloat16> : Float<BFLOAT16, float> {};
template <> struct Stored<float> : Float<FLOAT32, float> {};
template <> struct Stored<double> : Float<FLOAT64, double> {};

typedef Stored<Element>::real real;
constexpr bool IS_HALF = sizeof(Element) == 2;
// A *pack* is the 128 bits that one instruction can load or store, and has this many elements.
// Device memory moves in *sectors* of two packs.
constexpr int PACK = 16 / sizeof(Element), SECTOR_BYTES = 32;

// A thread's N consecutive elements, in registers.
template <class V, int N> struct Strip {
    static constexpr int size = N;
    V at[N];
};

#define FOR_EACH(k, strip) _Pragma("unroll") for (int k = 0; k < (strip).size; k++)

template <int N, class V> INLINE Strip<V, N> repeated(V value) {
    Strip<V, N> strip;
    FOR_EACH(k, strip) strip.at[k] = value;
    return strip;
}

template <class To, class From> INLINE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

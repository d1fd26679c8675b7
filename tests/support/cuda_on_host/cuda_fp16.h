struct __half {
    _Float16 value;
    __half() = default;
    __half(float x) : value(x) {}
    operator float() const { return value; }
};

struct __half2 {
    __half x, y;
};
inline __half2 __hmax2(__half2 a, __half2 b) { return {fmaxf(a.x, b.x), fmaxf(a.y, b.y)}; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }

// Moving evenly spaced elements, in packs wherever they are dense and aligned. Dtypes other than
// the kernel's Element are reached through a switch.

// The position of N consecutive elements, which start at element first + strip * N. With a single
// index, each load would have to test its alignment. Here alignment depends on `first` alone, so
// the compiler can move the test out of a loop over `strip`.
template <int N> struct Place {
    static constexpr int size = N;
    Index first, strip;

    INLINE Index index() const { return first + strip * N; }
    // The position of element i among these N, or -1 if it is not one of them.
    INLINE int slot_of(Index i) const { return Bits(i - index()) < N ? int(i - index()) : -1; }
};

typedef Strip<real, PACK> Pack;
constexpr int ELEMENT_DTYPE = Stored<Element>::code;

// A bfloat16 is the upper half of a float. CUDA's conversion would first move every other one to
// the lower half of a register, and then back up. Shifting the words directly is cheaper.
INLINE Pack unpack(uint4 bits) {
    auto stored = bit_cast<Strip<Element, PACK>>(bits);
    auto words = bit_cast<Strip<unsigned, 4>>(bits);
    Pack pack;
    FOR_EACH(k, pack) {
        unsigned upper = (k % 2 ? words.at[k / 2] >> 16 : words.at[k / 2]) << 16;
        pack.at[k] = ELEMENT_DTYPE == BFLOAT16 ? __uint_as_float(upper) : real(stored.at[k]);
    }
    return pack;
}

// Half types are rounded in pairs, since one instruction converts two floats.
template <int N> INLINE Strip<unsigned, N / 2> as_halves(const Strip<real, N>& strip, int dtype) {
    Strip<unsigned, N / 2> words;
    FOR_EACH(k, words) {
        float low = strip.at[2 * k], high = strip.at[2 * k + 1];
        words.at[k] = dtype == FLOAT16 ? bit_cast<unsigned>(__floats2half2_rn(low, high))
                                       : bit_cast<unsigned>(__floats2bfloat162_rn(low, high));
    }
    return words;
}

template <int N> INLINE uint4 packed(const Strip<real, N>& pack) {
    if constexpr (N < 8) return bit_cast<uint4>(pack);
    else return bit_cast<uint4>(as_halves(pack, ELEMENT_DTYPE));
}

// How many elements from this address on come before the next multiple of `bytes`.
INLINE Index head_at(const void* address, unsigned bytes = SECTOR_BYTES) {
    return -Bits(address) % bytes / sizeof(Element);
}

// What a loop's packs are aligned to. In a tile they need not fill sectors.
INLINE unsigned alignment_in(const Job& job) { return job.is_tiled ? sizeof(uint4) : SECTOR_BYTES; }

// Evenly spaced elements: a row, or an operand's innermost axis. It is *dense* if they are
// contiguous and of the type in question.
struct Run {
    char* data;
    Index stride;
    int dtype;
    bool is_aligned;  // whether the packs that will be asked for are known to be

    INLINE char* address(Index i) const { return data + i * stride; }

    template <class U = Element> INLINE bool is_dense() const {
        return dtype == Stored<U>::code && stride == sizeof(U);
    }
    INLINE bool is_half() const { return dtype == FLOAT16 || dtype == BFLOAT16; }
    // A kernel for a half type often has float32 operands as well, so those move in packs too.
    INLINE bool may_have_packs() const { return is_dense() || is_dense<real>(); }

    template <class U = Element, int N> INLINE bool has_packs(Place<N> place) const {
        return is_dense<U>() && (is_aligned || Bits(data + place.first * sizeof(U)) % 16 == 0);
    }
    template <class U = Element, int N> INLINE uint4* packs_at(Place<N> place) const {
        return (uint4*)(data + place.first * sizeof(U)) + place.strip * (N * sizeof(U) / 16);
    }

    template <int N> INLINE Strip<real, N> load(Place<N> place) const {
        if constexpr (N > 1)
            if (has_packs(place)) return unpack(*packs_at(place));
        if constexpr (N == 8)
            if (has_packs<float>(place)) {
                const uint4* packs = packs_at<float>(place);
                return bit_cast<Strip<real, N>>(Strip<uint4, 2>{packs[0], packs[1]});
            }
        if (N > 1 && stride == 0) return repeated<N>(read_any<real>(data, dtype));
        return gather_any<real, N>(address(place.index()), stride, dtype);
    }

    template <int N> INLINE void store(Place<N> place, const Strip<real, N>& strip) const {
        if constexpr (N > 1)
            if (has_packs(place)) return void(*packs_at(place) = packed(strip));
        if constexpr (N == 8)
            if (has_packs<float>(place)) {
                auto packs = bit_cast<Strip<uint4, 2>>(strip);
                FOR_EACH(k, packs) packs_at<float>(place)[k] = packs.at[k];
                return;
            }
        if constexpr (N == 4)  // A linear head turns float32 logits into a half gradient.
            if (is_half() && stride == 2 && Bits(data + place.first * 2) % 8 == 0) {
                Bits* fours = (Bits*)(data + place.first * 2);
                return void(fours[place.strip] = bit_cast<Bits>(as_halves(strip, dtype)));
            }
        scatter_any(address(place.index()), stride, dtype, strip);
    }

    INLINE real at(Index i) const { return load(Place<1>{i, 0}).at[0]; }
    INLINE void set(Index i, real x) const { store(Place<1>{i, 0}, repeated<1>(x)); }
};

INLINE Run row_of(const Job& job, Role role, Index row) {
    const Operand& operand = job.operands[role];
    return {address_of(job, role, row), operand.class_stride, operand.dtype};
}

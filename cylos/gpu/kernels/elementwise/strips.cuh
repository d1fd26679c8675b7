// The loop of the elementwise kernels, in which a thread walks its slice a strip at a time.

// The same N items of every operand. In each operand they must lie along the innermost axis, and
// be aligned to 16 bytes if that axis is dense.
template <int N> struct Items {
    static constexpr int size = N;
    const Job& job;
    Index first;

    INLINE Run run(Role role) const {
        const Operand& operand = job.operands[role];
        return {address_of(job, role, first), operand.stride, operand.dtype, true};
    }

    // An absent operand is 1 throughout.
    INLINE Strip<real, N> load(Role role) const {
        return has(job, role) ? run(role).load(Place<N>()) : repeated<N>(real(1));
    }

    INLINE void store(Role role, const Strip<real, N>& strip) const {
        run(role).store(Place<N>(), strip);
    }
};

// Whether all of this operand's packs from item `first` on meet the two conditions of Items.
INLINE bool has_packs_from(const Job& job, Role role, Index first) {
    if (!has(job, role)) return true;
    const Operand& operand = job.operands[role];
    const Axis* axes = job.axes + operand.first_axis;
    Bits offsets = Bits(operand.data) + first * operand.stride;
    if (operand.ndim > 1) {
        if ((first | axes->length) & (PACK - 1)) return false;
        for (int axis = 1; axis < operand.ndim; axis++) offsets |= axes[axis].stride;
    }
    Run run = {operand.data, operand.stride, operand.dtype};
    return !run.may_have_packs() || offsets % 16 == 0;
}

// Call `visit(items)` on packs, which follow the alignment of `leader`, and on the single items
// at either end. If the operands' packs do not line up, all items are single.
template <class Visit>
INLINE void for_each_strip(const Job& job, const Slice& slice, Role leader, bool takes_packs,
                           Visit visit) {
    Index count = slice.end - slice.begin, head = -slice.begin & (PACK - 1);
    Run leading = Items<1>{job, 0}.run(leader);
    if (leading.is_dense()) head = head_at(leading.address(slice.begin), alignment_in(job));
#pragma unroll
    for (int role = 0; role < OWN_ROLES; role++) {
        bool is_scale = role == DENOMINATOR || role == GRAD_OUTPUT;
        bool is_of_range = role == VALUE ? job.sums : is_scale && !job.has_own_scales;
        if (!is_of_range) takes_packs &= has_packs_from(job, Role(role), slice.begin + head);
    }
    head = takes_packs ? min(head, count) : count;
    Index whole = (count - head) & -PACK, first = slice.begin + head;
#pragma unroll 1
    for (Index i = first + slice.offset * PACK; i < first + whole; i += slice.step * PACK)
        visit(Items<PACK>{job, i});
#pragma unroll 1
    for (Index i = slice.offset; i < count - whole; i += slice.step)
        visit(Items<1>{job, slice.begin + (i < head ? i : i + whole)});
}

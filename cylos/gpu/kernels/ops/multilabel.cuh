// The multilabel margin loss in O(classes * log(labels)) for each row, with a block to a row.
//
// Summing a hinge for each pair of a class and a label would take O(classes * labels). But with the
// labels' scores sorted, a class's nonzero hinges are those with the n lowest labels, and a binary
// search finds n. Their sum is n times the smallest hinge, plus j times the step in score from
// label j - 1 to label j, for each j < n. All classes share those steps, so each step is added
// once, times the number of classes that reach it.

// A block's working memory: in shared memory if it fits, and else in the job's scratch.
struct Lists {
    real* ranked;   // the labels' scores, in ascending order
    int* repeats;   // how often each class is listed
    int* reaching;  // [j]: how many classes have more than j nonzero hinges

    INLINE Lists(const Job& job) {
        ranked = (real*)(job.scratch ? job.scratch + blockIdx.x * job.scratch_per_block
                                     : (char*)own_shared_memory());
        repeats = (int*)(ranked + job.classes), reaching = repeats + job.classes;
    }
};

INLINE Index id_at(const Job& job, Index row, Index j) {
    const Operand& target = job.operands[TARGET];
    return read_any<Index>(address_of(job, TARGET, row) + j * target.class_stride, target.dtype);
}

// Count each class's repeats. Return the list's length, or -1 if any entry is out of range.
INLINE Index read_list(const Job& job, Index row, const Lists& lists) {
    Index length = job.classes, lowest = job.operands[TARGET].dtype == UINT64 ? 0 : -1;
    __syncthreads();  // the last row's lists may still be in use
    for (Index j = threadIdx.x; j < job.classes; j += blockDim.x) {
        Index id = id_at(job, row, j);
        bool is_bad = id < lowest || id >= job.classes;
        if (is_bad) report(job, TARGET, row * job.classes + j);
        length = min(length, is_bad ? -1 : id < 0 ? j : length);
        lists.repeats[j] = lists.reaching[j] = 0;
    }
    length = all_reduce(job, blockDim.x, length, Lesser());
    for (Index j = threadIdx.x; j < length; j += blockDim.x)
        atomicAdd(lists.repeats + id_at(job, row, j), 1);
    __syncthreads();
    return length;
}

// A bitonic sort. The usual form needs a length that is a power of two. In this one every
// comparison puts the lower value first, so those with a partner past the end can be skipped.
INLINE void sort(real* values, Index count) {
    for (Index width = 1; width < count; width *= 2)
        for (Index stride = width; stride; stride /= 2) {
            __syncthreads();
            for (Index i = threadIdx.x; i < count; i += blockDim.x) {
                Index partner = i ^ (stride == width ? 2 * width - 1 : stride);
                if (partner < i || partner >= count) continue;
                real low = values[i], high = values[partner];
                if (high < low || low != low) values[i] = high, values[partner] = low;  // NaN last
            }
        }
    __syncthreads();
}

// How many of `ranked` lie below x + margin.
INLINE Index count_below(const real* ranked, Index count, real x, real margin) {
    Index low = 0;
    while (low < count) {
        Index middle = (low + count) / 2;
        if ((x - ranked[middle]) + margin > 0) low = middle + 1;
        else count = middle;
    }
    return low;
}

// Replace each count by the sum of it and all later ones.
INLINE void sum_suffixes(int* counts, Index size) {
    Index chunk = (size + blockDim.x - 1) / blockDim.x;
    Index begin = min(threadIdx.x * chunk, size), end = min(begin + chunk, size);
    __syncthreads();
    for (Index j = end - 2; j >= begin; j--) counts[j] += counts[j + 1];
    __syncthreads();
    int later = 0;
    for (Index next = end; next < size; next += chunk) later += counts[next];
    __syncthreads();
    for (Index j = begin; j < end; j++) counts[j] += later;
    __syncthreads();
}

INLINE double sum_hinges(const Job& job, Index row, Index labels) {
    Lists lists(job);
    Run scores = row_of(job, INPUT, row);
    real* ranked = lists.ranked;
    for (Index j = threadIdx.x; j < labels; j += blockDim.x)
        ranked[j] = scores.at(id_at(job, row, j));
    sort(ranked, labels);

    Sum<real> sum;
    for (Index i = threadIdx.x; i < job.classes; i += blockDim.x) {
        if (lists.repeats[i]) continue;
        real x = scores.at(i);
        // The search could skip over a hinge that is NaN. Infinite and NaN scores sort to the ends,
        // so testing the first and the last label finds any such hinge.
        if (isnan(x - ranked[0]) || isnan(x - ranked[labels - 1])) sum.add(not_a_number());
        Index n = count_below(ranked, labels, x, real(1));
        if (n == 0) continue;
        sum.add(n * ((x - ranked[n - 1]) + 1));
        atomicAdd(lists.reaching + n - 1, 1);
    }
    sum_suffixes(lists.reaching, labels);
    for (Index j = threadIdx.x + 1; j < labels; j += blockDim.x)
        sum.add(times(real(j * lists.reaching[j]), gap_below(ranked[j], ranked[j - 1])));
    return all_reduce_sum(job, sum.value());
}

INLINE void multilabel_margin(const Job& job) {
    Lists lists(job);
    for_each_item(job, [&](const Job& job, Index row) {
        real weight = item_of<real>(job, SAMPLE_WEIGHT, row);
        Index labels = weight == 0 ? 0 : read_list(job, row, lists);
        real loss = labels < 0 ? not_a_number() : 0;
        if (labels > 0 && job.has_results) loss = sum_hinges(job, row, labels);
        if (!has(job, INPUT_GRAD)) return weight * loss;

        Scale scale = row_scale(job, row, weight).and_then(isnan(loss) ? loss : real(1));
        Run scores = row_of(job, INPUT, row), grad = row_of(job, INPUT_GRAD, row);
        for (Index i = threadIdx.x; i < job.classes; i += blockDim.x) {
            Index count = 0;
            if (labels > 0) {
                Index repeats = lists.repeats[i];
                real x = scores.at(i);
                count = count_below(lists.ranked, labels, x, real(repeats == 0));
                if (repeats) count = -repeats * lists.reaching[min(count, labels - 1)];
            }
            grad.set(i, scale.of(real(count)));
        }
        return weight * loss;
    });
}

INLINE void listed_classes(const Job& job) {
    Lists lists(job);
    for_each_item(job, [&](const Job& job, Index row) {
        read_list(job, row, lists);
        Run mask = row_of(job, MASK, row);
        for (Index i = threadIdx.x; i < job.classes; i += blockDim.x)
            *mask.address(i) = lists.repeats[i] != 0;
        return 0.0f;
    });
}

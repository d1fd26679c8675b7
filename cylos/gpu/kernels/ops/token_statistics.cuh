// A token's statistics and their backward pass. Here a gap is also divided by the temperature.
// The CPU's ops/token_statistics.pxi derives the formulas.

// Without `HasLists`, a row has one id, which the kernel reads itself.
template <bool HasArgmax, bool HasLists> struct TokenRow : SoftmaxRow {
    // Its own sum is that of exp(-gap) * gap, upscaled.
    typedef Tally<1, 1, HasArgmax> Totals;
    Totals tally;

    INLINE TokenRow(const Job& job, Index row, Index begin, Index end)
        : SoftmaxRow(job, row, begin, end, false) {
        if (!HasLists) sample.take_label(job, item_of<Index>(job, TARGET, row), row);
        else sample.weight = !summary().is_masked, sample.is_bad = summary().is_bad;
    }

    INLINE real incoming(Role role) const {
        return has(job, role) ? item_of<real>(job, role, row) : real(0);
    }

    INLINE ListSummary summary() const {
        if (HasLists) return summary_of(job, row);
        return {incoming(GRAD_LOG_PROB), is_masked(), sample.is_bad, incoming(GRAD_LOG_PROB) != 0};
    }

    // Share the ids among a team. Each visit is `visit(k, id)`.
    template <class Visit> INLINE void for_each_id(Team team, Visit visit) const {
        if constexpr (HasLists) {
            const ListedId* list = list_of(job, row);
#pragma unroll 1
            for (Index k = team.thread; k < job.dims[DIM_IDS]; k += team.size) visit(k, list[k]);
        } else if (team.thread == 0) {
            real of_label = incoming(GRAD_LOG_PROB);
            visit(0, ListedId{sample.label, label_logit, of_label, of_label, 0, false});
        }
    }

    INLINE void add(Totals& totals) const {
        real top = totals.maxima.at[0];
        logits.part.for_each([&](auto place, auto x) {
            x = adjustment.of(place, x).logits;
            real ties = totals.ties(0), sum = 0;
            totals.add_logits(0, x, temperature, [&](int, real gap, real e) {
                sum += e * at_most_finite(gap);
            });
            totals.own(0).add_quickly(sum * temperature.rest);
            // Only a pack that adds a tie or a NaN is searched for it.
            if (HasArgmax && (totals.ties(0) != ties || isnan(sum))) FOR_EACH(k, x) {
                Index j = place.index() + k - (isnan(x.at[k]) ? Totals::NONE : 0);
                if (!(x.at[k] < top)) totals.argmax = min(totals.argmax, j);
            }
        });
    }

    // Measured from the higher max, each gap is larger by the rise.
    INLINE void raise(Totals& totals, Strip<Rise, 1> rises) const {
        totals.own(0) = rises.at[0].shifted(totals.own(0), rises.at[0].gap);
    }

    INLINE real mean_gap() { return downscaled(tally.own(0).rounded()) / tally.softmax().total(); }

    INLINE real conclude() {
        if (!HasArgmax) return 0;
        auto store = [&](Role role, real x) {
            *(real*)address_of(job, role, row) = times(sample.factor(), x);
        };
        Softmax s = tally.softmax();
        store(ENTROPY, mean_gap() + s.log_total());
        store(LSE, s.lse(inverse_t));
        Index argmax = is_masked() ? -1 : tally.argmax & (Totals::NONE - 1);
        *(Index*)address_of(job, ARGMAX, row) = argmax;
        return 0;
    }

    INLINE void conclude_ids() {
        if (!HasArgmax) return;
        Softmax s = tally.softmax();
        Team all = {thread_in_item(job), unsigned(job.threads_per_item)};
        for_each_id(all, [&](Index k, const ListedId& id) {
            real gap = gap_below(s.row_max, adjustment.logit_of(id.label, id.logit)) * inverse_t;
            real log_prob = id.label < 0 ? 0 : -gap - s.log_total();
            *(real*)address_in_list(job, LOG_PROB, row, k) = sample.factor() * log_prob;
        });
    }

    INLINE void write() {
        ListSummary of_ids = summary();
        real of_entropy = incoming(GRAD_ENTROPY), of_lse = incoming(GRAD_LOGSUMEXP);
        bool has_none = !sample.is_bad && !of_ids.has_gradient && of_entropy == 0 && of_lse == 0;
        if (has_none) return clear();
        Softmax s = tally.softmax();
        Result grads = result(INPUT_GRAD);
        real factor = sample.factor() * inverse_t / s.total(), mean = mean_gap();
        // A class's gradient is exp(-gap) times a line in its gap.
        ClampedGaps gaps = {s.row_max, temperature};
        real slope = factor * of_entropy * gaps.unit;
        auto gradient = [&](real gap, real of_lse) {
            return gaps.exp_of(gap) * (slope * gap + factor * (of_lse - of_entropy * mean));
        };
        auto at_every_class = [&](auto place, auto x) {
            auto at = adjustment.of(place, x);
            FOR_EACH(k, x) x.at[k] = gradient(gaps.of(at.logits.at[k]), of_lse - of_ids.incoming);
            grads.store(place, adjustment.chained(x, at));
        };
        // An id's own term is its incoming gradient times 1 - p, which must not cancel.
        auto at_id = [&](Index, const ListedId& id) {
            if (id.label < logits.part.begin || id.label >= logits.part.end || id.is_repeat) return;
            Place<1> place = {id.label, 0};
            auto at = adjustment.of(place, repeated<1>(id.logit));
            real gap = gaps.of(at.logits.at[0]), others = s.other_exps() - expm1(gap * -gaps.unit);
            real grad = gradient(gap, of_lse - id.of_rest) + factor * (id.of_label * others);
            grads.store(place, adjustment.chained(repeated<1>(grad), at));
        };
        logits.for_each_segment([&] {
            logits.part.for_each(at_every_class);
            logits.part.team.sync();
            for_each_id(logits.part.team, at_id);
        });
    }
};

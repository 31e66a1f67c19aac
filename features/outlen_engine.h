/* Part of outlen.h: from a request's texts and counts to a prediction.
 * SPDX-License-Identifier: Apache-2.0
 *
 * src/outlen/model/engines/reference.py computes the same in NumPy.
 */
#ifndef OUTLEN_ENGINE_H
#define OUTLEN_ENGINE_H

/* ---- From a text to raw features ----
 * Each step is a loop of its own, with no branch on the text, so that the processor overlaps many slow loads. */

typedef struct {
    size_t tokens, marked;
    const float *attention[OL_VIEWS];
    unsigned char window[OL_MOST_TOKENS + 8];     /* the text's two ends, in their frame */
    uint16_t starts[OL_MOST_TOKENS];              /* of each token in it, less one */
    uint64_t keys[OL_MOST_TOKENS];                /* three places late */
    float times[OL_MOST_TOKENS];                  /* the number beside each of `marks` */
    int8_t weights[2][OL_MOST_TOKENS][OL_VIEWS];  /* of each token, and of its pair with the one before */
    uint16_t meanings[OL_MOST_TOKENS][2];         /* likewise, but two places late */
    uint16_t marks[OL_MOST_TOKENS];               /* the few tokens that have a meaning */
} ol_terms;

static inline size_t ol_lowest_bit(uint64_t bits) {
#ifdef __GNUC__
    return (size_t)__builtin_ctzll(bits);
#else
    size_t at = 0;
    while (!(bits >> at & 1)) at++;
    return at;
#endif
}

/* A token's key is the sum of its byte pairs' squared codes, and a negative code starts a token. */
static inline size_t ol_tokenize(const int16_t *codes, size_t edge, ol_source text, ol_terms *found) {
    const size_t head = text.held < edge ? text.held : edge, tail = text.held - head < edge ? text.held - head : edge;
    const size_t pairs = OL_LEADING + head + tail + 2;
    unsigned char *window = found->window, *body = window + 1 + OL_LEADING;
    uint64_t sum = 0, last = 0;
    size_t count = 0;
    memcpy(window, " \xFE\xFE\xFE\xFE\xFE\xFE", 1 + OL_LEADING);
    if (head) memcpy(body, text.data, head);
    if (tail) memcpy(body + head, text.data + text.held - tail, tail);
    memset(body + head + tail, 0xFF, 2 + 8);

    for (size_t first = 0; first < pairs; first += 64) {
        const size_t block = pairs - first < 64 ? pairs - first : 64;
        uint64_t sums[64], starts = 0;
        for (size_t i = 0; i < block; i += 8) {
            uint32_t eight = 0;
            for (size_t j = 0; j < 8; j++) {
                uint16_t pair;
                int64_t code;
                memcpy(&pair, window + first + i + j, 2), code = codes[pair];
                sums[i + j] = sum, sum += (uint64_t)(code * code);
                eight |= (uint32_t)code & 0x10000u << j; /* all bits above the 16th are its sign */
            }
            starts |= (uint64_t)(eight >> 16) << i;
        }
        for (starts &= UINT64_MAX >> (64 - block); starts; starts &= starts - 1) {
            const size_t at = ol_lowest_bit(starts);
            found->starts[count] = (uint16_t)(first + at);
            found->keys[count++] = sums[at] - last, last = sums[at];
        }
    }
    return count; /* the first is that of no token, and the next two only lead up to the third */
}

/* A perfect hash: each bucket's pilot sends its keys to slots of their own. */
static inline uint32_t ol_slot(const ol_reader *r, uint64_t key) {
    uint64_t hash = key * 0x9E3779B97F4A7C15u;
    hash = (hash ^ r->pilots[(hash >> 32) * r->buckets >> 32]) * 0xD6E8FEB86659FD93u;
    hash = (hash >> 32) * r->slots >> 32;
#ifdef __GNUC__
    __builtin_prefetch(r->terms + hash);
#endif
    return (uint32_t)hash;
}

static inline void ol_fetch(const ol_term *term, uint64_t key, int8_t *weights, uint16_t *meaning) {
    uint64_t first;
    uint32_t known, four;
    memcpy(&first, term, 8), memcpy(&four, term->weights, 4);
    known = 0u - ((first & 0xFFFFFFFFFFFFu) == key), four &= known;
    memcpy(weights, &four, 4), *meaning = (uint16_t)(first >> 48 & known);
}

static inline void ol_find_terms(const int16_t *codes, const ol_reader *reader, ol_source text, ol_terms *found) {
    const ol_reader r = *reader; /* a copy, which no store below can change */
    const size_t tokens = ol_tokenize(codes, r.edge, text, found) - 3;
    const uint64_t *keys = found->keys + 3, *before = keys - 1;
    uint32_t slots[OL_MOST_TOKENS][2];
    size_t marked = 0;
    for (size_t t = 0; t < tokens; t++) {
        slots[t][0] = ol_slot(&r, keys[t]), slots[t][1] = ol_slot(&r, before[t] * OL_PAIR_FACTOR + keys[t]);
    }
    memset(found->meanings, 0, 2 * sizeof *found->meanings);
    for (size_t t = 0; t < tokens; t++) {
        uint16_t *meanings = found->meanings[t + 2];
        const uint64_t key = keys[t], pair = before[t] * OL_PAIR_FACTOR + key;
        ol_fetch(r.terms + slots[t][0], key, found->weights[0][t], meanings);
        ol_fetch(r.terms + slots[t][1], pair, found->weights[1][t], meanings + 1);
    }
    for (size_t t = 0; t < tokens; t++) {
        found->marks[marked] = (uint16_t)t, marked += (found->meanings[t + 2][0] | found->meanings[t + 2][1]) != 0;
    }
    found->tokens = tokens, found->marked = marked;
}

/* As `number_at` in engines/reference.py, for token `t`. */
static inline float ol_digits(const ol_terms *found, size_t t) {
    const unsigned char *at = found->window + found->starts[t + 2] + 1;
    char kinds[OL_NUMBER_BYTES + 4] = {0}; /* 1 for a digit, 2 for a comma or a stop */
    size_t i;
    float value = 0;
    if ((unsigned char)(*at - ',') > '9' - ',') return 0;
    for (i = 0; i < OL_NUMBER_BYTES; i++) kinds[i] = at[i] == ',' || at[i] == '.' ? 2 : at[i] >= '0' && at[i] <= '9';
    if (kinds[i = kinds[0] == 2] != 1) return 0;
    for (; kinds[i]; i++) {
        size_t digits = 0;
        if (kinds[i] == 1) {
            value = 10 * value + (float)(at[i] - '0');
            continue;
        }
        while (digits < 3 && kinds[i + 1 + digits] == 1) digits++;
        if (!digits) return -value;
        if (digits < 3 && i + 1 + digits < OL_NUMBER_BYTES) return value;
    }
    return i == OL_NUMBER_BYTES ? 1000 * value : value;
}

static inline int ol_role(const ol_reader *r, const ol_terms *found, size_t t) {
    return r->roles[found->meanings[t + 2][0]] + r->roles[found->meanings[t + 2][1]];
}

/* The value in `numbers` of a token and its pair. */
static inline float ol_spelled(const ol_reader *r, const uint16_t meanings[2]) {
    return r->numbers[meanings[0]] + r->numbers[meanings[1]];
}

/* Whether the tokens before `t` say that it describes something, as in "my 2000-word essay". */
static inline int ol_describes(const ol_reader *r, const ol_terms *found, size_t t) {
    const float older = ol_spelled(r, found->meanings[t]);
    return ol_spelled(r, found->meanings[t + 1]) + (older > 0 ? older : 0) < 0;
}

/* Make token `t` look like every other stated number. It returns the bytes that the token takes. */
static inline size_t ol_mask(const ol_reader *r, ol_terms *found, size_t t) {
    uint64_t *keys = found->keys + 3;
    if (keys[t] == OL_STATED_KEY) return 0;
    keys[t] = OL_STATED_KEY;
    ol_fetch(r->terms + ol_slot(r, keys[t]), keys[t], found->weights[0][t], found->meanings[t + 2]);
    for (size_t u = t; u <= t + 1 && u < found->tokens; u++) {
        const uint64_t pair = (keys - 1)[u] * OL_PAIR_FACTOR + keys[u];
        ol_fetch(r->terms + ol_slot(r, pair), pair, found->weights[1][u], found->meanings[u + 2] + 1);
    }
    return (size_t)(found->starts[t + 3] - found->starts[t + 2]);
}

/* Find the number one or two tokens from each unit, and mask it. It returns the bytes that those numbers take. */
static inline size_t ol_find_numbers(const ol_reader *r, ol_terms *found) {
    unsigned char stated[OL_MOST_TOKENS];
    size_t bytes = 0;
    int any = 0;
    for (size_t i = 0; i < found->marked; i++) {
        const size_t t = found->marks[i];
        const int side = r->roles ? ol_role(r, found, t) : 0;
        float times = r->roles ? 0 : ol_spelled(r, found->meanings[t]) + ol_spelled(r, found->meanings[t + 1]);
        for (size_t step = 1; step <= 2 && side; step++) {
            const size_t u = side > 0 ? t - step : t + step;
            float digits, spelled;
            if (u >= found->tokens || ol_describes(r, found, u)) continue;
            digits = ol_digits(found, u), spelled = ol_spelled(r, found->meanings[u + 2]);
            if (side > 0 && spelled >= 1) times += (float)floor(spelled);
            if (digits == 0) continue;
            if (!any) memset(stated, 0, found->tokens);
            times += digits > 0 ? digits : side < 0 ? -digits : 0, stated[u] = 1, any = 1;
        }
        found->times[i] = times;
    }
    for (size_t t = 0; any && t < found->tokens; t++) {
        if (stated[t]) bytes += ol_mask(r, found, t);
    }
    return bytes;
}

/* How much each token counts in each view. A view is anchored at the last of its strongest marks. */
static inline void ol_attend(const ol_reader *r, const ol_terms *found, const float *attention[OL_VIEWS]) {
    const size_t end = found->tokens - OL_SETTLED;
    int32_t best[OL_VIEWS]; /* a strength, and below it a place */
    for (size_t v = 0; v < OL_VIEWS; v++) best[v] = (int32_t)end - 1;
    for (size_t i = 0; i < found->marked && found->marks[i] < end; i++) {
        const uint16_t t = found->marks[i], *meanings = found->meanings[t + 2];
        const uint16_t *own = r->strengths + meanings[0] * OL_VIEWS, *pair = r->strengths + meanings[1] * OL_VIEWS;
        for (size_t v = 0; v < OL_VIEWS; v++) {
            const int32_t rank = (own[v] + pair[v]) << 12 | t;
            best[v] = rank > best[v] ? rank : best[v];
        }
    }
    for (size_t v = 0; v < OL_VIEWS; v++) {
        attention[v] = r->curves + (2 * v + 1) * r->places - r->moved[v * r->places + (size_t)(best[v] & 4095)];
    }
}

/* A number for each view. Passed whole, it stays in one vector register. */
typedef struct {
    float of[OL_VIEWS];
} ol_four;

static inline ol_four ol_plus(ol_four sum, float factor, ol_four more) {
    for (size_t v = 0; v < OL_VIEWS; v++) sum.of[v] += factor * more.of[v];
    return sum;
}

static inline ol_four ol_share(const float *const attention[OL_VIEWS], size_t t) {
    const ol_four share = {{attention[0][t], attention[1][t], attention[2][t], attention[3][t]}};
    return share;
}

static inline void ol_add_marks(const ol_reader *r, size_t meaning, float factor, ol_four share, ol_four *sums) {
    const ol_entry *entry = r->entries + meaning * r->marks_each, *end = entry + r->marks_each;
    for (; entry < end; entry++) sums[entry->index] = ol_plus(sums[entry->index], factor * entry->weight, share);
}

static inline float ol_asinh(float x) { return x > 0 ? logf(x + sqrtf(x * x + 1)) : x < 0 ? asinhf(x) : 0; }

#ifdef OL_AVX2
/* The first sums of `ol_read`, eight tokens at a time. It returns how many tokens it took. */
OL_AVX2 static inline size_t ol_sum_words(const ol_terms *found, const float *const attention[OL_VIEWS], ol_four *words,
                                          ol_four *total) {
    __m256 sums[2 * OL_VIEWS];
    size_t t = 0;
    for (int v = 0; v < 2 * OL_VIEWS; v++) sums[v] = _mm256_setzero_ps();
    for (; t + 8 <= found->tokens; t += 8) {
        const __m256i own = _mm256_loadu_si256((const __m256i *)(const void *)found->weights[0][t]);
        const __m256i pair = _mm256_loadu_si256((const __m256i *)(const void *)found->weights[1][t]);
        for (int v = 0; v < OL_VIEWS; v++) {
            const __m256 share = _mm256_loadu_ps(attention[v] + t);
            const __m256i weight = _mm256_add_epi32(_mm256_srai_epi32(_mm256_slli_epi32(own, 24 - 8 * v), 24),
                                                    _mm256_srai_epi32(_mm256_slli_epi32(pair, 24 - 8 * v), 24));
            sums[v] = _mm256_fmadd_ps(share, _mm256_cvtepi32_ps(weight), sums[v]);
            sums[OL_VIEWS + v] = _mm256_add_ps(sums[OL_VIEWS + v], share);
        }
    }
    for (int half = 0; half < 2; half++) {
        const __m256 *of = sums + half * OL_VIEWS;
        const __m256 both = _mm256_hadd_ps(_mm256_hadd_ps(of[0], of[1]), _mm256_hadd_ps(of[2], of[3]));
        const __m128 four = _mm_add_ps(_mm256_castps256_ps128(both), _mm256_extractf128_ps(both, 1));
        _mm_storeu_ps((half ? total : words)->of, four);
    }
    return t;
}
#endif

static inline void ol_read(const outlen_model *m, const ol_reader *r, ol_source text, ol_terms *found, float *raw) {
    const ol_four zero = {{0}};
    const float **attention = found->attention;
    ol_four words = zero, total = zero;
    ol_four sums[2 * OL_MOST_MARKS + 1], *timed = sums + r->marks; /* plain, times the number beside it, the size */
    size_t done = 0;
    float tokens;

    ol_find_terms(m->codes, r, text, found);
    if (r->counts) text.size -= ol_find_numbers(r, found);
    else found->marked = 0; /* a list of names has only its words' score */
    ol_attend(r, found, attention);
#ifdef OL_AVX2
    if (m->wide) done = ol_sum_words(found, attention, &words, &total);
#endif
    for (size_t t = done; t < found->tokens; t++) {
        const ol_four share = ol_share(attention, t);
        for (size_t v = 0; v < OL_VIEWS; v++) {
            words.of[v] += share.of[v] * (float)(found->weights[0][t][v] + found->weights[1][t][v]);
            total.of[v] += share.of[v];
        }
    }
    for (size_t c = 0; c < r->marks; c++) sums[c] = ol_plus(zero, r->base[c], total), timed[c] = zero;
    timed[r->marks].of[0] = (float)text.size;
    for (size_t i = 0; i < found->marked; i++) {
        const size_t t = found->marks[i];
        const uint16_t own = found->meanings[t + 2][0], pair = found->meanings[t + 2][1];
        const float times = found->times[i];
        const ol_four share = ol_share(attention, t);
        ol_add_marks(r, own, 1, share, sums);
        if (pair) ol_add_marks(r, pair, 1, share, sums);
        if (times != 0) ol_add_marks(r, own, times, share, timed), ol_add_marks(r, pair, times, share, timed);
    }

    tokens = sums[r->picks[0] / OL_VIEWS].of[r->picks[0] % OL_VIEWS];
    for (size_t v = 0; v < OL_VIEWS; v++) {
        *raw++ = words.of[v] * r->steps[v] * (r->powers[v] == 0 ? 1 : powf(tokens, r->powers[v]));
    }
    for (size_t i = 0; i < r->counts; i++) {
        const float count = sums[r->picks[1 + i] / OL_VIEWS].of[r->picks[1 + i] % OL_VIEWS];
        *raw++ = ol_asinh(count < r->ceilings[i] ? count : r->ceilings[i]);
    }
    for (size_t i = 0; i < r->cues; i++) {
        float cue = 0;
        for (size_t v = 0; v < OL_VIEWS; v++) cue += r->cue_views[i * OL_VIEWS + v] * (timed - r->cues)[i].of[v];
        *raw++ = cue < 1 ? cue : 1;
    }
}

static inline size_t ol_width(const ol_reader *r) { return OL_VIEWS + r->counts + r->cues; }

static inline void ol_read_empty(outlen_model *m) {
    const ol_source nothing = {NULL, 0, 0};
    ol_terms found;
    for (size_t i = 0, at = 0; i < m->texts; at += ol_width(&m->readers[i++])) {
        ol_read(m, &m->readers[i], nothing, &found, m->empty + at);
    }
}

/* The telling words of the tools' names, by the low bits of their keys. */
typedef struct {
    size_t count, tokens;
    uint64_t filter[64]; /* a bit for each, so that few of a question's words need a search */
    uint32_t keys[OL_MOST_TOKENS];
} ol_names;

static inline void ol_keep_names(const ol_reader *r, const ol_terms *found, ol_names *names) {
    memset(names->filter, 0, sizeof names->filter);
    names->tokens = found->tokens;
    for (size_t t = 0; t < found->tokens; t++) {
        const uint32_t key = (uint32_t)found->keys[t + 3];
        names->keys[names->count] = key, names->filter[key >> 9 & 63] |= (uint64_t)1 << (key >> 3 & 63);
        names->count += r->roles[found->meanings[t + 2][0]] != OL_COMMON;
    }
}

static inline float ol_shared_words(const ol_terms *prompt, const ol_names *names) {
    float shared = 0;
    for (size_t t = 0; t < prompt->tokens; t++) {
        const uint32_t key = (uint32_t)prompt->keys[t + 3];
        int same = 0;
        if (!(names->filter[key >> 9 & 63] >> (key >> 3 & 63) & 1)) continue;
        for (size_t i = 0; i < names->count; i++) same |= names->keys[i] == key;
        if (same) shared += prompt->attention[0][t];
    }
    return shared / sqrtf((float)names->tokens);
}

/* As `tool_use` in engines/reference.py. The last raw feature holds the shared words. */
static inline float ol_tool_use(const outlen_model *m, const float *raw) {
    float sum = 0;
    for (size_t i = 0; i < m->tool_entries; i++) sum += m->tool_use[i].weight * raw[m->tool_use[i].index];
    return sum < 0 ? 0 : sum > 1 ? 1 : sum;
}

/* Each feature is a sum of raw ones, times another sum that is held between 0 and 1, if it has such a gate. */
static inline void ol_features(const outlen_model *m, const ol_source *texts, const float *counts, float *features) {
    float raw[OL_MOST_FEATURES + 1];
    const int offered = m->counts == OUTLEN_COUNTS && counts[OUTLEN_TOOLS] > 0;
    size_t at = 0;
    ol_terms found;
    ol_names names;
    names.count = 0;
    for (size_t i = 0; i < m->texts; i++) at += ol_width(&m->readers[i]);
    for (size_t i = m->texts, first = at; i--;) { /* the prompt comes last, so that its tokens are still at hand */
        const ol_reader *r = &m->readers[i];
        first -= ol_width(r);
        if (texts[i].size) ol_read(m, r, texts[i], &found, raw + first);
        else memcpy(raw + first, m->empty + first, ol_width(r) * sizeof(float));
        if (offered && i == OL_TOOL_NAMES && texts[i].size) ol_keep_names(r, &found, &names);
    }
    for (size_t i = 0; i < m->counts; i++) {
        raw[at + i] = ol_asinh(counts[i]), raw[at + m->counts + i] = counts[i] < 1 ? counts[i] : 1;
    }
    if (m->counts == OUTLEN_COUNTS) {
        raw[m->raws - 1] = names.count && texts[0].size ? ol_shared_words(&found, &names) : 0;
        raw[m->raws - 1] = offered ? ol_tool_use(m, raw) : 0;
    }
    raw[m->raws] = 1;
    for (size_t f = 0; f < m->features; f++) features[f] = raw[m->copied[f]];
    for (size_t i = 0; i < m->mixed_count; i++) {
        const size_t f = m->mixed[i];
        size_t next = f ? m->ends[2 * f - 1] : 0;
        float value = 0, gate = 0;
        for (; next < m->ends[2 * f]; next++) value += m->entries[next].weight * raw[m->entries[next].index];
        if (next < m->ends[2 * f + 1]) {
            for (; next < m->ends[2 * f + 1]; next++) gate += m->entries[next].weight * raw[m->entries[next].index];
            value *= gate < 0 ? 0 : gate > 1 ? 1 : gate;
        }
        features[f] = value;
    }
}

/* ---- From features to a prediction ---- */

static inline uint32_t ol_step(const ol_node *nodes, uint32_t at, const float *features) {
    return (nodes[at].route >> 10) + (features[nodes[at].route & 1023] >= nodes[at].value);
}

/* Several trees at a time, since each step waits for the one before it. A step from a leaf goes nowhere. */
static inline ol_four ol_add_trees(const outlen_model *m, const float *features, ol_four raw) {
    static const ol_four units[OL_TARGETS] = {{{1, 0, 0, 0}}, {{0, 1, 0, 0}}, {{0, 0, 1, 0}}, {{0, 0, 0, 1}}};
    enum { LANES = 8 };
    for (size_t first = 0; first < m->tree_count; first += LANES) {
        const ol_tree *trees = m->trees + first;
        const size_t count = m->tree_count - first < LANES ? m->tree_count - first : (size_t)LANES;
        uint32_t at[LANES], depth = 0;
        for (size_t i = 0; i < LANES; i++) {
            const ol_tree *tree = &trees[i < count ? i : 0];
            at[i] = tree->root, depth = tree->depth > depth ? tree->depth : depth;
        }
        while (depth--) {
            for (size_t i = 0; i < LANES; i++) at[i] = ol_step(m->nodes, at[i], features);
        }
        for (size_t i = 0; i < count; i++) raw = ol_plus(raw, m->nodes[at[i]].value, units[trees[i].target]);
    }
    return raw;
}

static inline int ol_label(const outlen_model *m, const double *chances) {
    int best = 0;
    for (int i = 1; i < 3; i++) {
        if (chances[i] * m->label_weights[i] > chances[best] * m->label_weights[best]) best = i;
    }
    return best;
}

/* `features` has room for one more than the model's. */
static inline outlen_prediction ol_score(const outlen_model *m, float *features) {
    outlen_prediction said;
    ol_four raw = {{0}}, other = {{0}}, rows[2]; /* two sums, since each addition waits for the one before it */
    float out[5] = {0}, chances[3], top, sum = 0;
    features[m->features] = -HUGE_VALF;
    for (size_t f = 0; f + 1 < m->features; f += 2) {
        memcpy(rows, m->linear + f * OL_TARGETS, sizeof rows);
        raw = ol_plus(raw, features[f], rows[0]), other = ol_plus(other, features[f + 1], rows[1]);
    }
    if (m->features % 2) {
        memcpy(rows, m->linear + (m->features - 1) * OL_TARGETS, sizeof *rows);
        raw = ol_plus(raw, features[m->features - 1], rows[0]);
    }
    raw = ol_add_trees(m, features, ol_plus(raw, 1, other));
    for (size_t h = 0; h < m->hidden; h++) {
        float hidden = m->offset[h];
        for (size_t i = 0; i < OL_TARGETS; i++) hidden += raw.of[i] * m->into[h * OL_TARGETS + i];
        hidden = hidden > 0 ? hidden : 0;
        for (size_t i = 0; i < 5; i++) out[i] += hidden * m->heads[h * 5 + i];
    }
    top = out[0] > out[1] ? out[0] : out[1], top = top > out[2] ? top : out[2];
    for (int i = 0; i < 3; i++) sum += chances[i] = expf(out[i] - top);
    for (int i = 0; i < 3; i++) said.probabilities[i] = chances[i] / sum;
    said.label = ol_label(m, said.probabilities);
    said.expected_tokens = expf(out[3]);
    said.p90_tokens = out[4] > out[3] ? expf(out[4]) : said.expected_tokens;
    return said;
}

/* ---- An LLM's scale, and a cap: as in model/prediction.py ---- */

static inline double ol_scaled_chance(double chance, double mean_over_threshold, double scale, double power) {
    double typical, closeness = scale < 1 ? scale : 1 / scale;
    if (scale == 1) return chance;
    chance = chance < 1e-6 ? 1e-6 : chance > 1 - 1e-6 ? 1 - 1e-6 : chance;
    typical = power * log(mean_over_threshold) - 1.5 / power;
    return 1 / (1 + exp(-typical - power * log(scale) - (log(chance / (1 - chance)) - typical) * closeness * closeness));
}

typedef struct {
    double scale, added, cap;
    int thinks;
} ol_adjustment;

/* With the fewest tokens that a request allows, and for all the answers that it asks for. */
static inline ol_adjustment ol_with_options(ol_adjustment by, const float *counts, double mean) {
    const double answers = counts[OUTLEN_N_CHOICES] > 1 ? counts[OUTLEN_N_CHOICES] : 1;
    double least = counts[OUTLEN_MIN_TOKENS];
    if (counts[OUTLEN_IGNORE_EOS] > 0) least = by.cap > 0 ? by.cap : fmax(least, OL_ENDLESS);
    if (least - mean * by.scale > by.added) by.added = least - mean * by.scale;
    by.scale *= answers, by.added *= answers, by.cap *= answers;
    return by;
}

static inline outlen_prediction ol_adjusted(const outlen_model *m, outlen_prediction said, ol_adjustment by) {
    const double limit = by.cap > 0 ? by.cap : HUGE_VAL, mean = said.expected_tokens;
    const double expected = mean * by.scale + by.added, p90 = said.p90_tokens * by.scale + 2 * by.added;
    const double scale = by.added > 0 ? by.scale + by.added / mean : by.scale;
    double past[2] = {1 - said.probabilities[0], said.probabilities[2]};
    said.expected_tokens = expected < limit ? expected : limit;
    said.p90_tokens = p90 < limit ? p90 : limit;
    if (scale == 1 && limit >= m->thresholds[1]) return said;

    for (int i = 0; i < 2; i++) {
        if (limit < m->thresholds[i]) past[i] = 0;
        else past[i] = ol_scaled_chance(past[i], mean / m->thresholds[i], scale, *m->odds_power);
    }
    past[1] = past[1] < past[0] ? past[1] : past[0];
    said.probabilities[0] = 1 - past[0], said.probabilities[1] = past[0] - past[1], said.probabilities[2] = past[1];
    said.label = ol_label(m, said.probabilities);
    return said;
}

#endif

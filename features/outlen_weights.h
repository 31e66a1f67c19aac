/* Part of outlen.h: loading a weights file, and checking every size and index in it.
 * SPDX-License-Identifier: Apache-2.0
 *
 * src/outlen/model/engines/weights.py describes the file.
 */
#ifndef OUTLEN_WEIGHTS_H
#define OUTLEN_WEIGHTS_H

enum {
    OL_FORMAT = 2,
    OL_VIEWS = 4,
    OL_TARGETS = 4, /* the score, and three classes' margins */
    OL_SETTLED = 4, /* a mark among the last few tokens anchors no view */
    OL_PAIR_FACTOR = 37,
    OL_LEADING = 6, /* tokens before those of the text; one more follows them */
    OL_NUMBER_BYTES = 7,
    OL_STATED_KEY = 1, /* of every number that stands beside a unit */
    OL_COMMON = 2,     /* the role of a word that any tool's name may have; a unit's is 1 or -1 */
    OL_TOOL_NAMES = 2, /* their place among the texts */
    OL_ENDLESS = 4096, /* tokens of an answer that may not end and has no cap */
    OL_MOST_TIDIED = 1 << 18, /* bytes of a text; of a longer one only the two ends are tidied */
    OL_MOST_TEXTS = 4,
    OL_MOST_EDGE = 512,
    OL_MOST_TOKENS = 2 * OL_MOST_EDGE + OL_LEADING + 3,
    OL_MOST_MARKS = 64,
    OL_MOST_FEATURES = 512,
    OL_MOST_HIDDEN = 64,
    OL_MOST_DEPTH = 32,
    OL_MOST_NAME = 200
};

typedef struct {
    uint32_t key_low;
    uint16_t key_high, meaning;
    int8_t weights[OL_VIEWS];
} ol_term;

typedef struct {
    float value;    /* a threshold, or a leaf's output */
    uint32_t route; /* the left child times 1024, plus the feature */
} ol_node;

typedef struct {
    uint32_t root, depth, target;
} ol_tree;

typedef struct {
    uint32_t index;
    float weight;
} ol_entry;

/* How one text becomes raw features. */
typedef struct {
    uint32_t edge, buckets, slots, marks, marks_each, places, counts, cues;
    const uint32_t *picks;
    const uint16_t *pilots, *strengths, *moved;
    const int8_t *roles; /* NULL in format 1, which knows numbers only from a table */
    const ol_term *terms;
    const ol_entry *entries;
    const float *steps, *powers, *numbers, *base, *curves, *ceilings, *cue_views;
} ol_reader;

struct outlen_model {
    uint32_t wide; /* whether this processor has AVX2 */
    uint32_t texts, counts, raws, features, tree_count, hidden, llms, thinkers, pair_count, tool_entries;
    const int16_t *codes;
    ol_reader readers[OL_MOST_TEXTS];
    const uint32_t *ends, *thinks, *pairs, *composed;
    const ol_entry *entries, *tool_use;
    const ol_tree *trees;
    const ol_node *nodes;
    const float *linear, *into, *offset, *heads;
    const double *label_weights, *thresholds, *odds_power, *thinking, *llm_scales;
    const char *llm_keys, *thinker_keys;
    float empty[OL_MOST_FEATURES]; /* the raw features of empty texts, which most requests have */
    uint16_t copied[OL_MOST_FEATURES], mixed[OL_MOST_FEATURES], mixed_count; /* most features just copy a raw one */
};

typedef struct {
    const unsigned char *at;
    size_t left;
    uint32_t format;
    uint32_t rows, columns; /* of the array last taken */
    int failed;
} ol_cursor;

#define OL_ANY UINT32_MAX

/* The next array, if it has this shape and lies within the file. */
static inline const void *ol_array(ol_cursor *c, size_t width, uint32_t rows, uint32_t columns) {
    uint32_t shape[2];
    uint64_t cells, size;
    c->rows = c->columns = 0;
    if (c->failed || (c->failed = c->left < sizeof shape)) return NULL;
    memcpy(shape, c->at, sizeof shape);
    cells = (uint64_t)shape[0] * shape[1];
    size = sizeof shape + ((cells * width + 7) & ~(uint64_t)7);
    c->failed = (rows != OL_ANY && shape[0] != rows) || (columns != OL_ANY && shape[1] != columns) ||
                cells > UINT32_MAX || size > c->left;
    if (c->failed) return NULL;
    c->rows = shape[0], c->columns = shape[1];
    c->at += (size_t)size, c->left -= (size_t)size;
    return c->at - (size_t)size + sizeof shape;
}

static inline const float *ol_floats(ol_cursor *c, uint32_t rows, uint32_t columns) {
    const float *values = (const float *)ol_array(c, sizeof(float), rows, columns);
    for (uint32_t i = 0; i < c->rows * c->columns; i++) c->failed |= !(fabsf(values[i]) < 1e30f);
    return values;
}

static inline const double *ol_factors(ol_cursor *c, uint32_t count) {
    const double *values = (const double *)ol_array(c, sizeof(double), 1, count);
    for (uint32_t i = 0; i < c->columns; i++) c->failed |= !(values[i] >= 0 && values[i] < 1e30);
    return values;
}

static inline const ol_entry *ol_entries(ol_cursor *c, uint32_t rows, uint32_t end) {
    const ol_entry *values = (const ol_entry *)ol_array(c, sizeof(ol_entry), rows, OL_ANY);
    for (uint32_t i = 0; i < c->rows * c->columns; i++) {
        c->failed |= values[i].index >= end || !(fabsf(values[i].weight) < 1e30f);
    }
    return values;
}

static inline const uint32_t *ol_indices(ol_cursor *c, uint32_t count, uint32_t end) {
    const uint32_t *values = (const uint32_t *)ol_array(c, sizeof(uint32_t), 1, count);
    for (uint32_t i = 0; i < c->columns; i++) c->failed |= values[i] >= end;
    return values;
}

/* `count` strings, each ended by a NUL. */
static inline const char *ol_strings(ol_cursor *c, uint32_t count) {
    const char *text = (const char *)ol_array(c, 1, 1, OL_ANY);
    for (uint32_t i = 0; i < c->columns; i++) count -= !text[i];
    c->failed |= count != 0;
    return text;
}

static inline uint32_t ol_crc32(const unsigned char *data, size_t size) {
    uint32_t table[256], crc = UINT32_MAX;
    for (uint32_t i = 0; i < 256; i++) {
        table[i] = i;
        for (int bit = 0; bit < 8; bit++) table[i] = table[i] >> 1 ^ (table[i] & 1) * 0xEDB88320u;
    }
    for (size_t i = 0; i < size; i++) crc = table[(crc ^ data[i]) & 255] ^ crc >> 8;
    return ~crc;
}

static inline int ol_load_reader(ol_cursor *c, ol_reader *r) {
    const uint32_t *edge = ol_indices(c, 1, OL_MOST_EDGE + 1);
    uint32_t meanings;
    r->pilots = (const uint16_t *)ol_array(c, sizeof(uint16_t), 1, OL_ANY), r->buckets = c->columns;
    r->terms = (const ol_term *)ol_array(c, sizeof(ol_term), 1, OL_ANY), r->slots = c->columns;
    r->steps = ol_floats(c, 1, OL_VIEWS);
    r->base = ol_floats(c, 1, OL_ANY), r->marks = c->columns;
    r->numbers = ol_floats(c, 1, OL_ANY), meanings = c->columns;
    r->entries = ol_entries(c, meanings, r->marks), r->marks_each = c->columns;
    r->strengths = (const uint16_t *)ol_array(c, sizeof(uint16_t), meanings, OL_VIEWS);
    if (c->failed || !r->buckets || !r->slots || r->marks > OL_MOST_MARKS || r->marks_each > r->marks) return 0;
    for (uint32_t i = 0; i < r->slots; i++) c->failed |= r->terms[i].meaning >= meanings;

    r->edge = *edge, r->places = 2 * r->edge + OL_LEADING + 3;
    r->moved = (const uint16_t *)ol_array(c, sizeof(uint16_t), OL_VIEWS, r->places);
    for (uint32_t i = 0; i < c->rows * c->columns; i++) c->failed |= r->moved[i] >= r->places;
    r->curves = ol_floats(c, OL_VIEWS, 2 * r->places);
    r->powers = ol_floats(c, 1, OL_VIEWS);
    r->ceilings = ol_floats(c, 1, OL_ANY), r->counts = c->columns;
    if (r->counts > OL_MOST_FEATURES) return 0;
    r->picks = ol_indices(c, 1 + r->counts, 2 * r->marks * OL_VIEWS + 1);
    r->cue_views = ol_floats(c, OL_ANY, OL_VIEWS), r->cues = c->rows;
    if (c->failed || r->cues > r->marks) return 0;
    if (c->format > 1) r->roles = (const int8_t *)ol_array(c, 1, 1, meanings);
    return !c->failed;
}

static inline int ol_load_mixing(ol_cursor *c, outlen_model *m) {
    const uint32_t *counts = ol_indices(c, 1, OUTLEN_COUNTS + 1);
    if (c->failed) return 0;
    m->counts = *counts, m->raws += 2 * m->counts;
    if (m->counts == OUTLEN_COUNTS) m->raws++; /* how far the request looks like using a tool */
    ol_strings(c, m->raws); /* their names */
    m->entries = ol_entries(c, 1, m->raws + 1);
    m->ends = ol_indices(c, OL_ANY, c->columns + 1), m->features = c->columns / 2;
    for (uint32_t i = 1; i < c->columns; i++) c->failed |= m->ends[i] < m->ends[i - 1];
    if (c->failed || m->raws > OL_MOST_FEATURES || m->features > OL_MOST_FEATURES) return 0;
    for (uint32_t f = 0, first = 0; f < m->features; first = m->ends[2 * f + 1], f++) {
        const int alone = m->ends[2 * f] == first + 1 && m->ends[2 * f + 1] == first + 1;
        const int copies = alone && m->entries[first].weight == 1;
        m->copied[f] = (uint16_t)(copies ? m->entries[first].index : m->raws);
        if (!copies) m->mixed[m->mixed_count++] = (uint16_t)f;
    }
    return 1;
}

/* A leaf is its own left child, and tests a feature past the last, which is below every number. */
static inline int ol_load_trees(ol_cursor *c, outlen_model *m) {
    uint32_t nodes;
    m->nodes = (const ol_node *)ol_array(c, sizeof(ol_node), 1, OL_ANY), nodes = c->columns;
    for (uint32_t i = 0; i < nodes; i++) {
        uint32_t left = m->nodes[i].route >> 10, feature = m->nodes[i].route & 1023;
        if (!(fabsf(m->nodes[i].value) < 1e30f) || feature > m->features) return 0;
        if (feature == m->features ? left != i : left <= i || left + 1 >= nodes) return 0;
    }
    m->trees = (const ol_tree *)ol_array(c, sizeof(ol_tree), 1, OL_ANY), m->tree_count = c->columns;
    for (uint32_t i = 0; i < m->tree_count; i++) {
        const ol_tree *tree = &m->trees[i];
        if (tree->root >= nodes || tree->depth > OL_MOST_DEPTH || tree->target >= OL_TARGETS) return 0;
    }
    return !c->failed;
}

static inline void ol_read_empty(outlen_model *m);

static inline const char *ol_load_arrays(outlen_model *m, uint32_t format, const unsigned char *arrays, size_t size) {
    ol_cursor c = {arrays, size, format, 0, 0, 0};
    const uint32_t *texts;
    memset(m, 0, sizeof *m);
    m->codes = (const int16_t *)ol_array(&c, sizeof(int16_t), 256, 256);
    texts = ol_indices(&c, 1, OL_MOST_TEXTS + 1);
    if (c.failed || !(m->texts = *texts)) return "its tokenizer is damaged";
    for (int i = 0; i < 256; i++) { /* the frame around a text must give the tokens that are counted on */
        if (m->codes[0xFE00 | i] >= 0 || m->codes[0xFF00 | i] >= 0) return "its tokenizer is damaged";
    }
    for (uint32_t i = 0; i < m->texts; i++) {
        if (!ol_load_reader(&c, &m->readers[i])) return "its table of words is damaged";
        m->raws += OL_VIEWS + m->readers[i].counts + m->readers[i].cues;
    }
    if (!ol_load_mixing(&c, m)) return "its list of features is damaged";
    if (!ol_load_trees(&c, m)) return "its trees are damaged";

    m->linear = ol_floats(&c, m->features, OL_TARGETS);
    m->into = ol_floats(&c, OL_ANY, OL_TARGETS), m->hidden = c.rows;
    m->offset = ol_floats(&c, 1, m->hidden);
    m->heads = ol_floats(&c, m->hidden, 5);
    m->label_weights = ol_factors(&c, 3);
    m->thresholds = ol_factors(&c, 2);
    m->odds_power = ol_factors(&c, 1);
    m->thinking = ol_factors(&c, 3);
    m->llm_scales = ol_factors(&c, OL_ANY), m->llms = c.columns;
    m->llm_keys = ol_strings(&c, m->llms);
    m->thinks = ol_indices(&c, OL_ANY, 2), m->thinkers = c.columns;
    m->thinker_keys = ol_strings(&c, m->thinkers);
    if (c.failed || m->hidden > OL_MOST_HIDDEN) return "its calibration is damaged";
    if (format > 1) {
        m->pairs = ol_indices(&c, OL_ANY, UINT32_MAX), m->pair_count = c.columns;
        m->composed = ol_indices(&c, m->pair_count, 0x10000);
        m->tool_use = ol_entries(&c, 1, m->raws), m->tool_entries = c.columns;
    }
    if (m->counts == OUTLEN_COUNTS) c.failed |= format < 2 || m->texts != OL_MOST_TEXTS;
    if (c.failed || c.left) return "its last tables are damaged";
#ifdef OL_AVX2
    m->wide = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
#endif
    ol_read_empty(m);
    return NULL;
}

static inline const char *outlen_load(outlen_model *m, const void *file, size_t size) {
    const unsigned char *bytes = (const unsigned char *)file;
    uint32_t header[2];
    if (size < 16 || memcmp(bytes, "OUTLENW", 8)) return "it is not an outlen weights file";
    if ((uintptr_t)file % 8) return "its bytes are not aligned to 8 in memory";
    memcpy(header, bytes + 8, sizeof header);
    if (!header[0] || header[0] > OL_FORMAT) return "its format is newer than this outlen.h, or this machine is big-endian";
    if (header[1] != ol_crc32(bytes + 16, size - 16)) return "it is damaged: its checksum is wrong";
    return ol_load_arrays(m, header[0], bytes + 16, size - 16);
}

#endif

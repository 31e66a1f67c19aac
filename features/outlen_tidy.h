/* Part of outlen.h: one spelling for texts that look alike.
 * SPDX-License-Identifier: Apache-2.0
 *
 * This follows src/outlen/model/tidy.py, which is the definition.
 */
#ifndef OUTLEN_TIDY_H
#define OUTLEN_TIDY_H

/* Only the bytes at a text's two ends are read. `size` is that of the whole, of which `data` may lack the middle. */
typedef struct {
    const unsigned char *data;
    size_t held, size;
} ol_source;

static inline int ol_is_space(uint32_t c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

/* These take a code point. They have no branches, so that a loop over them is vectorised. */
#define OL_IS_NO_BREAK(c) (((c) == 0xA0) | ((c) == 0x2007) | ((c) == 0x202F))
#define OL_WITHIN(type, c, first, last) ((type)((c) - (first)) <= (last) - (first))
#define OL_IS_MARK(type, c)                                                                                    \
    (OL_WITHIN(type, c, 0x300, 0x36F) | OL_WITHIN(type, c, 0x653, 0x655) | OL_WITHIN(type, c, 0x1161, 0x11C2) | \
     OL_WITHIN(type, c, 0x3099, 0x309A))

static inline ol_source ol_trimmed(const unsigned char *data, size_t size) {
    ol_source text;
    while (size && ol_is_space(data[size - 1])) size--;
    while (size && ol_is_space(*data)) data++, size--;
    text.data = data, text.held = text.size = size;
    return text;
}

/* Whether there may be a no-break space or a mark, going by their first and last bytes. */
static inline int ol_may_be_untidy(const unsigned char *data, size_t size) {
    unsigned char high = 0, found = 0;
    for (size_t i = 0; i < size; i++) high |= data[i];
    if (high < 0x80) return 0;
    for (size_t i = 1; i < size; i++) {
        const unsigned char a = data[i - 1], b = data[i];
        found |= (unsigned char)(((a & 0xFE) == 0xCC) | ((a == 0xC2) & (b == 0xA0)) |
                                 ((a == 0xD9) & OL_WITHIN(uint8_t, b, 0x93, 0x95)) |
                                 ((a == 0xE1) & OL_WITHIN(uint8_t, b, 0x85, 0x87)));
    }
    for (size_t i = 2; i < size; i++) {
        const unsigned char a = data[i - 2], b = data[i - 1], c = data[i];
        found |= (unsigned char)(((a == 0xE2) & (b == 0x80) & ((c == 0x87) | (c == 0xAF))) |
                                 ((a == 0xE3) & (b == 0x82) & OL_WITHIN(uint8_t, c, 0x99, 0x9A)));
    }
    return found;
}

/* The character at `*at`, which moves past it. A byte that starts no character of up to three bytes is OL_BYTE plus itself. */
enum { OL_BYTE = 0x10000 };
static inline uint32_t ol_next_char(const unsigned char **at, const unsigned char *end) {
    const unsigned char *p = (*at)++;
    uint32_t c;
    if (*p < 0x80) return *p;
    if (*p < 0xC2 || *p > 0xEF || end - p < 2 || (p[1] & 0xC0) != 0x80) return OL_BYTE + (uint32_t)*p;
    if (*p < 0xE0) return *at = p + 2, (*p & 31u) << 6 | (p[1] & 63u);
    if (end - p < 3 || (p[2] & 0xC0) != 0x80) return OL_BYTE + (uint32_t)*p;
    c = (*p & 15u) << 12 | (p[1] & 63u) << 6 | (p[2] & 63u);
    return c < 0x800 ? OL_BYTE + (uint32_t)*p : (*at = p + 3, c);
}

/* The one character for a letter and a mark, or 0. */
static inline uint32_t ol_compose(const outlen_model *m, uint32_t letter, uint32_t mark) {
    const uint32_t pair = letter << 16 | mark;
    size_t low = 0, high = m->pair_count;
    if (letter >= OL_BYTE || !OL_IS_MARK(uint32_t, mark)) return 0;
    if (OL_WITHIN(uint32_t, letter, 0x1100, 0x1112) && OL_WITHIN(uint32_t, mark, 0x1161, 0x1175)) {
        return 0xAC00 + ((letter - 0x1100) * 21 + mark - 0x1161) * 28; /* a Korean syllable, and then its final */
    }
    if (OL_WITHIN(uint32_t, letter, 0xAC00, 0xD7A3) && OL_WITHIN(uint32_t, mark, 0x11A8, 0x11C2)) {
        return (letter - 0xAC00) % 28 ? 0 : letter + mark - 0x11A7;
    }
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (m->pairs[middle] == pair) return m->composed[middle];
        if (m->pairs[middle] < pair) low = middle + 1;
        else high = middle;
    }
    return 0;
}

/* Holds the two ends of a text that is written to it: the first bytes, and then a ring of the last. */
typedef struct {
    unsigned char bytes[2 * OL_MOST_EDGE + 8]; /* a caller that fills it by whole characters needs a few more */
    size_t size;
} ol_ends;

static inline void ol_put_byte(ol_ends *ends, uint32_t byte) {
    ends->bytes[ends->size < OL_MOST_EDGE ? ends->size : OL_MOST_EDGE + ends->size % OL_MOST_EDGE] = (unsigned char)byte;
    ends->size++;
}

static inline void ol_put_char(ol_ends *ends, uint32_t c) {
    if (c >= 0x80 && c < OL_BYTE) {
        if (c >= 0x800) ol_put_byte(ends, 0xE0 | c >> 12);
        ol_put_byte(ends, c >= 0x800 ? 0x80 | (c >> 6 & 63) : 0xC0 | c >> 6);
        c = 0x80 | (c & 63);
    }
    ol_put_byte(ends, c & 255);
}

static inline void ol_put_tidied(const outlen_model *m, const unsigned char *at, const unsigned char *end, ol_ends *ends) {
    uint32_t last = ol_next_char(&at, end);
    while (at < end) {
        const uint32_t c = ol_next_char(&at, end), both = ol_compose(m, last, c);
        if (!both) ol_put_char(ends, last);
        last = both ? both : OL_IS_NO_BREAK(c) ? ' ' : c;
    }
    ol_put_char(ends, last);
}

/* The size of the space or no-break space that starts at `at`, or that ends there if `back`; 0 if there is none. */
static inline size_t ol_space_size(const unsigned char *at, size_t left, int back) {
    for (size_t size = 1; size <= 3 && size <= left; size++) {
        const unsigned char *start = back ? at - size : at, *end = start + size;
        const uint32_t c = ol_next_char(&start, end);
        if (start == end && (ol_is_space(c) || OL_IS_NO_BREAK(c))) return size;
    }
    return 0;
}

/* The text as the model reads it. If more than trimming changes it, its two ends are kept in `room`. */
static inline ol_source ol_tidy(const outlen_model *m, const unsigned char *data, size_t size, ol_ends *room) {
    const size_t half = OL_MOST_TIDIED / 2, seen = 4 * OL_MOST_EDGE;
    unsigned char ring[OL_MOST_EDGE];
    ol_source text = {data, size, size};
    size_t step, turn;
    if (!m->pair_count) return text;
    text = ol_trimmed(data, size), data = text.data, size = text.size;
    if (size <= OL_MOST_TIDIED / 2 ? !ol_may_be_untidy(data, size)
                                   : !ol_may_be_untidy(data, seen) && !ol_may_be_untidy(data + size - seen, seen)) {
        return text; /* of so long a text, the size is past its ceiling whatever the middle holds */
    }
    while ((step = ol_space_size(data, size, 0))) data += step, size -= step;
    while ((step = ol_space_size(data + size, size, 1))) size -= step;
    room->size = 0;
    if (size > OL_MOST_TIDIED) ol_put_tidied(m, data, data + half, room), data += size - half, size = half;
    if (size) ol_put_tidied(m, data, data + size, room);

    text.data = room->bytes, text.held = text.size = room->size;
    if (room->size > 2 * OL_MOST_EDGE) {
        memcpy(ring, room->bytes + OL_MOST_EDGE, sizeof ring), turn = room->size % OL_MOST_EDGE;
        for (size_t i = 0; i < OL_MOST_EDGE; i++) room->bytes[OL_MOST_EDGE + i] = ring[(turn + i) % OL_MOST_EDGE];
        text.held = 2 * OL_MOST_EDGE;
    }
    return text;
}

#endif

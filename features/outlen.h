/* outlen.h: predict an answer's length from a request's body and a version's request.weights or text.weights.
 * SPDX-License-Identifier: Apache-2.0
 *
 *     outlen_model model;
 *     const char *problem = outlen_load(&model, file, file_size);
 *     outlen_prediction said;
 *     outlen_status status = outlen_predict_json(&model, body, size, room, outlen_room(size), &said);
 *
 * C99 or C++11, with -lm. Nothing is allocated and no state is kept, so any number of threads may share a model. A
 * prediction takes under 64 KiB of stack. Define OUTLEN_NO_SIMD to leave out the vector instructions.
 *
 * The interface comes first. The engine and the reader of bodies are in the headers that this one includes. Names that
 * start with ol_ are internal.
 */
#ifndef OUTLEN_H
#define OUTLEN_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) && defined(__x86_64__) && !defined(_MSC_VER) && !defined(OUTLEN_NO_SIMD)
#include <immintrin.h>
#define OL_AVX2 __attribute__((target("avx2,fma,bmi,bmi2")))
#endif

/* UTF-8. It needs no terminator, may hold any bytes, and may be NULL when size is 0. */
typedef struct {
    const char *data;
    size_t size;
} outlen_text;

/* What is known of a conversation, as in protocols/requests/shape.py. Sizes are in characters, and whatever is absent is 0. */
enum {
    OUTLEN_CONTEXT_CHARS,         /* of the system prompt and all turns */
    OUTLEN_TURN,                  /* questions, this one included */
    OUTLEN_PREVIOUS_PROMPT_CHARS, /* of the question before */
    OUTLEN_EARLIER_ANSWERS,
    OUTLEN_EARLIER_ANSWER_CHARS, /* of them all, with their tool calls' names and arguments */
    OUTLEN_LONGEST_ANSWER_CHARS,
    OUTLEN_PREVIOUS_ANSWER_CHARS,
    OUTLEN_OLDER_ANSWER_CHARS,   /* of the one before that */
    OUTLEN_PREVIOUS_REPLY_CHARS, /* of the last answer that called no tool */
    OUTLEN_EARLIER_TOOL_CALLS,
    OUTLEN_TOOL_STEPS,        /* answers since the last question */
    OUTLEN_LAST_RESULTS,      /* tool results that end the request */
    OUTLEN_LAST_RESULT_CHARS, /* of them all */
    OUTLEN_TOOLS,             /* how many are offered */
    OUTLEN_MAX_TOKENS,        /* it also clamps the prediction */
    OUTLEN_MUST_CALL_TOOL,    /* 1 must, -1 may not */
    OUTLEN_ANSWER_FORMAT,     /* 1 JSON, 2 a schema */
    OUTLEN_THINKING_EFFORT,   /* 1 minimal, 2 low, 3 medium, 4 high, 5 xhigh, 6 max */
    OUTLEN_THINKING_BUDGET,   /* in tokens */
    OUTLEN_VERBOSITY,         /* 1 low, 2 medium, 3 high */
    OUTLEN_ONE_LINE,          /* 1 if a line break stops the answer */
    OUTLEN_KIND,              /* of a front end's background call: KINDS in model/feature_sets.py has the codes */
    OUTLEN_COMPLETION,        /* 1 for an editor's completion */
    OUTLEN_MIN_TOKENS,
    OUTLEN_IGNORE_EOS, /* 1 if the answer runs on to its cap */
    OUTLEN_N_CHOICES,  /* answers to generate; the prediction is for them all */
    OUTLEN_THINKS,     /* outlen_predict works this out from the request's `llm` and `thinking` */
    OUTLEN_COUNTS
};

/* text.weights reads only the prompt, the LLM, the thinking setting and the cap. */
typedef struct {
    outlen_text prompt; /* the last question */
    outlen_text system;
    outlen_text tools;      /* the names of those offered, joined by spaces, and with a space for each _ */
    outlen_text last_tools; /* likewise, of those that the previous answer called */
    float counts[OUTLEN_COUNTS];
    outlen_text llm; /* its name, in any spelling */
    int thinking;    /* 1 on, 0 off, -1 left to the LLM */
} outlen_request;

typedef struct {
    int label;               /* 0 short, 1 medium, 2 long */
    double probabilities[3]; /* of each of those */
    double expected_tokens;  /* the mean length: order a queue by this */
    double p90_tokens;       /* nine answers in ten are no longer */
} outlen_prediction;

typedef struct outlen_model outlen_model;

/* NULL, or why the file is refused. The model points into the file's bytes, which must stay where they are, unchanged,
 * and be aligned as malloc aligns them. */
static inline const char *outlen_load(outlen_model *model, const void *file, size_t size);

/* A request that is one question, taken as it stands, and nothing else. Set its other fields where you know them. */
static inline outlen_request outlen_prompt(const char *utf8, size_t size);

static inline outlen_prediction outlen_predict(const outlen_model *model, const outlen_request *request);

enum { OUTLEN_MOST_DEPTH = 100, OUTLEN_MOST_BYTES = 64 << 20 };

typedef enum {
    OUTLEN_OK,
    OUTLEN_NOT_JSON,    /* broken JSON or UTF-8; a lone surrogate in an escape is read as U+FFFD */
    OUTLEN_NO_QUESTION, /* not a request, or one whose question is not text */
    OUTLEN_TOO_DEEP,    /* more than OUTLEN_MOST_DEPTH lists and objects inside one another */
    OUTLEN_TOO_LARGE,   /* more than OUTLEN_MOST_BYTES */
    OUTLEN_NO_ROOM,
    OUTLEN_UNSUPPORTED /* one of a few oddities that only the Python parser reads; README.md lists them */
} outlen_status;

/* Predict from a body in any protocol that outlen reads, with its LLM, thinking and cap applied. The body is not
 * changed, may hold any bytes, and needs no terminator. `room` is memory of yours to work in, which one thread can use
 * for call after call. `*prediction` is set only if the result is OUTLEN_OK. */
static inline outlen_status outlen_predict_json(const outlen_model *model, const char *body, size_t size, void *room,
                                                size_t room_size, outlen_prediction *prediction);

/* Its first half, for a caller that then sets the LLM or the cap. The request points into the body and the room. */
static inline outlen_status outlen_read_json(const char *body, size_t size, void *room, size_t room_size,
                                             outlen_request *request);

/* The room to lend for a body of this size. Only a body that is mostly tiny values, such as token ids, needs more. */
static inline size_t outlen_room(size_t body_size);

/* NULL for OUTLEN_OK, or why a body is refused. */
static inline const char *outlen_problem(outlen_status status);

/* ---- The engine. Each needs those before it. ---- */

#include "outlen_weights.h"
#include "outlen_tidy.h"
#include "outlen_engine.h"

/* ---- An LLM's name: as `llm_key` in protocols/requests/llm_names.py ---- */

#include "outlen_tables.h"

static inline char ol_lower(char c) { return c >= 'A' && c <= 'Z' ? (char)(c + ('a' - 'A')) : c; }

/* In lower case. All beyond ASCII counts as a letter. */
static inline int ol_is_alnum(char c) { return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c & 0x80; }

/* Past the first of the space-separated words that stands whole at `at`, or NULL. In them, # is any digit. */
static inline const char *ol_word(const char *at, const char *words) {
    while (*words) {
        const char *p = at;
        while (*words && *words != ' ' && (*words == '#' ? *p >= '0' && *p <= '9' : *p == *words)) p++, words++;
        if ((!*words || *words == ' ') && !ol_is_alnum(*p)) return p;
        words += strcspn(words, " ");
        words += *words == ' ';
    }
    return NULL;
}

/* Past the name of a quantisation at `at`, or NULL. */
static inline const char *ol_quantisation(const char *at) {
    const char *end = ol_word(at, "q# iq# ud-q# ud_q# ud-iq# ud_iq#"), *more;
    if (end) {
        while ((more = ol_word(end, "_# _k _nl _s _m _l _xs _xm _xl _xxs _xxm _xxl"))) end = more;
        return end;
    }
    more = at + (*at == 'b' ? 1 : !strncmp(at, "nv", 2) || !strncmp(at, "mx", 2) ? 2 : 0);
    if ((end = ol_word(more, "f4 f8 f16 f32 fp4 fp8 fp16 fp32"))) {
        return (more = ol_word(end, "-dynamic _dynamic")) ? more : end;
    }
    return ol_word(at, "awq gptq bnb qat int4 int8 3bit 4bit 8bit 3-bit 4-bit 8-bit w4a8 w4a16 w8a8 w8a16 quantized");
}

static inline void ol_llm_key(outlen_text name, char key[OL_MOST_NAME + 1]) {
    const size_t size = name.size < OL_MOST_NAME ? name.size : (size_t)OL_MOST_NAME;
    const char *given = name.data + (name.size - size), *at, *end;
    char lower[OL_MOST_NAME + 1] = {0}, *out = key;
    int is_path;
    for (size_t i = 0; i < size; i++) lower[i] = ol_lower(given[i]);
    is_path = lower[0] >= 'a' && lower[0] <= 'z' && lower[1] == ':' && strspn(lower + 2, "/\\");
    is_path |= strspn(lower, "/\\~.") > 0 || (size >= 5 && !strcmp(lower + size - 5, ".gguf"));
    for (at = end = lower; *end; end++) at = *end == '/' || (is_path && *end == '\\') ? end + 1 : at;
    while (*at) {
        if (!ol_is_alnum(*at)) at++;
        else if ((end = ol_quantisation(at))) at = end;
        else if ((end = ol_word(at, ol_noise))) at = end;
        else while (ol_is_alnum(*at)) *out++ = *at++;
    }
    if (out == key) memcpy(key, given, size), out += size;
    *out = 0;
}

static inline int ol_never_thinks(outlen_text llm);

/* As `_adjustment` in model/model.py. */
static inline ol_adjustment ol_adjustment_for(const outlen_model *m, const outlen_request *request) {
    ol_adjustment by = {1, 0, request->counts[OUTLEN_MAX_TOKENS], 0};
    const char *known = m->llm_keys;
    int thinks = request->thinking;
    char key[OL_MOST_NAME + 1];
    key[0] = 0;
    if (request->llm.size) ol_llm_key(request->llm, key);
    if (thinks < 0 && m->counts == OUTLEN_COUNTS && ol_never_thinks(request->llm)) thinks = 0;
    for (size_t i = 0; *key && i < m->llms; i++, known += strlen(known) + 1) {
        if (strcmp(known, key)) continue;
        by.scale = m->llm_scales[i];
        break;
    }
    known = m->thinker_keys; /* the longest come first */
    for (size_t i = 0; thinks < 0 && i < m->thinkers; i++, known += strlen(known) + 1) {
        if (strncmp(known, key, strlen(known))) continue;
        thinks = m->thinks[i] ? 1 : -1;
        break;
    }
    if (thinks > 0) by.added = by.scale * m->thinking[2], by.thinks = 1;
    if (thinks >= 0) by.scale *= m->thinking[thinks > 0];
    return by;
}

/* ---- The interface ---- */

static inline outlen_request outlen_prompt(const char *utf8, size_t size) {
    outlen_request request;
    memset(&request, 0, sizeof request);
    request.prompt.data = utf8, request.prompt.size = size, request.thinking = -1;
    return request;
}

static inline outlen_prediction ol_plain(const outlen_model *m, const ol_source *texts, const float *counts) {
    float features[OL_MOST_FEATURES + 1];
    ol_features(m, texts, counts, features);
    return ol_score(m, features);
}

#ifdef OL_AVX2
/* The same code, compiled again for newer processors. */
OL_AVX2 __attribute__((flatten)) static inline outlen_prediction ol_plain_wide(const outlen_model *m,
                                                                               const ol_source *texts,
                                                                               const float *counts) {
    return ol_plain(m, texts, counts);
}
#endif

/* The texts are tidy already. It sets the last of the counts. */
static inline outlen_prediction ol_predict(const outlen_model *m, const ol_source *texts, float *counts,
                                           ol_adjustment by) {
    outlen_prediction said;
    counts[OUTLEN_THINKS] = (float)by.thinks;
#ifdef OL_AVX2
    said = m->wide ? ol_plain_wide(m, texts, counts) : ol_plain(m, texts, counts);
#else
    said = ol_plain(m, texts, counts);
#endif
    return ol_adjusted(m, said, m->counts == OUTLEN_COUNTS ? ol_with_options(by, counts, said.expected_tokens) : by);
}

static inline outlen_prediction outlen_predict(const outlen_model *m, const outlen_request *request) {
    const outlen_text texts[OL_MOST_TEXTS] = {request->prompt, request->system, request->tools, request->last_tools};
    ol_source sources[OL_MOST_TEXTS];
    ol_ends rooms[OL_MOST_TEXTS];
    float counts[OUTLEN_COUNTS];
    for (size_t i = 0; i < OL_MOST_TEXTS; i++) {
        sources[i] = ol_tidy(m, (const unsigned char *)texts[i].data, texts[i].size, &rooms[i]);
    }
    memcpy(counts, request->counts, sizeof counts);
    return ol_predict(m, sources, counts, ol_adjustment_for(m, request));
}

/* ---- From a body to a request. Each needs those before it. ---- */

#include "outlen_json.h"
#include "outlen_questions.h"
#include "outlen_body.h"

#endif

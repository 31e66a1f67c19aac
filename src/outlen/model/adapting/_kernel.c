/* What words.py and correction.py define, in C. The names and constants are explained there, and in ridge.py and
 * calibration.py. Nothing here lets go of the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { WINDOW_CHARS = 256, WINDOW_TOKENS = 64, EDGE_TOKENS = 6, MAX_BLOCKS = 8 };
enum { MAX_KEYS = 4 * WINDOW_TOKENS, SET_SLOTS = 4 * MAX_KEYS };

typedef struct {
    uint32_t key;
    float value;
} Entry;

/* words.py */

static uint32_t mix(uint32_t first, uint32_t second) {
    uint32_t mixed = first * 0x9E3779B1u + second;
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6Bu;
    return mixed ^ mixed >> 13;
}

typedef enum { SPACE, LETTER, DIGIT, SINGLE } Class;

static Class class_of(Py_UCS4 c) {
    if ((c | 32) - 'a' < 26 || (c >= 0xC0 && c <= 0xDFF) || (c >= 0x1E00 && c <= 0x1FFF)) return LETTER;
    if (c == ' ' || c == '\t' || c == '\r') return SPACE;
    return c - '0' < 10 ? DIGIT : SINGLE;
}

/* Hash the tokens of text[at:end], and return how many there are. */
static int tokenize(PyObject *text, Py_ssize_t at, Py_ssize_t end, uint32_t *tokens) {
    const void *data = PyUnicode_DATA(text);
    const int kind = (int)PyUnicode_KIND(text);
    int count = 0;
    while (at < end) {
        Py_UCS4 c = PyUnicode_READ(kind, data, at);
        const Class first = class_of(c);
        uint32_t state = 0x811C9DC5u;
        at++;
        if (first == SPACE) continue;
        for (;; at++) {
            state = (state ^ (c - 'A' < 26 ? c + 32 : c)) * 0x01000193u;
            if (first == SINGLE || at == end) break;
            c = PyUnicode_READ(kind, data, at);
            if (class_of(c) != first) break;
        }
        tokens[count++] = state;
    }
    return count;
}

/* Write an entry for each distinct key, and return the end of them. */
static Entry *put_entries(Entry *out, const uint32_t *keys, int count, uint32_t salt, double variance) {
    uint16_t places[SET_SLOTS] = {0}; /* in `keys`, plus one */
    int distinct = 0;
    for (int i = 0; i < count; i++) {
        uint32_t slot = keys[i] % SET_SLOTS;
        while (places[slot] && keys[places[slot] - 1] != keys[i]) slot = (slot + 1) % SET_SLOTS;
        if (places[slot]) continue;
        places[slot] = (uint16_t)(i + 1);
        out[distinct++].key = mix(keys[i], salt);
    }
    for (int i = 0; i < distinct; i++) out[i].value = (float)sqrt(variance / distinct);
    return out + distinct;
}

static Entry *put_text(Entry *out, PyObject *text, uint32_t salt, double of_words, double of_edges) {
    uint32_t head[WINDOW_CHARS], last[WINDOW_CHARS], keys[MAX_KEYS];
    const Py_ssize_t length = PyUnicode_GET_LENGTH(text);
    const int in_head = tokenize(text, 0, Py_MIN(length, WINDOW_CHARS), head);
    const int in_last = tokenize(text, Py_MAX(length - WINDOW_CHARS, 0), length, last);
    const int heads = Py_MIN(in_head, WINDOW_TOKENS), tails = Py_MIN(in_last, WINDOW_TOKENS);
    const uint32_t *tail = last + in_last - tails;
    int count = 0;
    for (int i = 0; i < heads; i++) keys[count++] = head[i];
    for (int i = 0; i < tails; i++) keys[count++] = tail[i];
    for (int i = 1; i < heads; i++) keys[count++] = mix(head[i - 1], head[i]);
    for (int i = 1; i < tails; i++) keys[count++] = mix(tail[i - 1], tail[i]);
    out = put_entries(out, keys, count, salt, of_words);
    count = 0;
    for (int i = 0; i < Py_MIN(heads, EDGE_TOKENS); i++) keys[count++] = mix(head[i], 1);
    for (int i = Py_MAX(tails - EDGE_TOKENS, 0); i < tails; i++) keys[count++] = mix(tail[i], 2);
    return put_entries(out, keys, count, salt, of_edges);
}

static PyObject *hash_words(PyObject *module, PyObject *blocks) {
    Entry entries[MAX_BLOCKS * (MAX_KEYS + 2 * EDGE_TOKENS)], *end = entries;
    if (!PyList_Check(blocks) || PyList_GET_SIZE(blocks) > MAX_BLOCKS) {
        return PyErr_Format(PyExc_TypeError, "The blocks must be a list of at most %d.", MAX_BLOCKS);
    }
    for (Py_ssize_t i = 0; i < Py_MIN(PyList_GET_SIZE(blocks), MAX_BLOCKS); i++) {
        unsigned int salt;
        double of_words, of_edges;
        PyObject *text;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(blocks, i), "IddU", &salt, &of_words, &of_edges, &text)) return NULL;
        end = put_text(end, text, salt, of_words, of_edges);
    }
    return PyBytes_FromStringAndSize((const char *)entries, (char *)end - (char *)entries);
}

/* ridge.py */

enum { WEIGHTS = 1 << 18, MAX_EXAMPLES = 5000, MAX_ENTRIES = 3 << 20, STEPS = 10, PERIOD = 50 };
enum { INTERCEPTS = 5, REFIT_PASSES = 4, LEVEL_EXAMPLES = 200 };
#define MOST_PULL 0.6

typedef struct {
    size_t count;
    uint32_t context, llm;
    double squares, length, start, noise, dual;
    Entry entries[];
} Example;

typedef struct {
    float weights[WEIGHTS];
    Example *examples[MAX_EXAMPLES + 1]; /* a ring */
    size_t oldest, count, entries;
    uint64_t learnt;
    double start;
} Ridge;

static double clip(double value, double low, double high) { return value < low ? low : value > high ? high : value; }

static double dot(const float *weights, const Entry *entries, size_t count, uint32_t context) {
    double sum = 0;
    for (const Entry *one = entries; one < entries + count; one++) {
        sum += one->value * (weights[one->key % WEIGHTS] + weights[(one->key ^ context) % WEIGHTS]);
    }
    return sum;
}

static void set_dual(float *weights, Example *example, double dual) {
    const float multiple = (float)(dual - example->dual);
    for (const Entry *one = example->entries; one < example->entries + example->count; one++) {
        const float change = multiple * one->value;
        weights[one->key % WEIGHTS] += change;
        weights[(one->key ^ example->context) % WEIGHTS] += change;
    }
    example->dual = dual;
}

static Example **at_age(Ridge *ridge, size_t age) {
    return &ridge->examples[(ridge->oldest + ridge->count - 1 - age) % (MAX_EXAMPLES + 1)];
}

static void step(float *weights, Example *one) {
    const double left = one->length - one->start - dot(weights, one->entries, one->count, one->context);
    const double dual = one->dual + (left - one->noise * one->dual) / (one->noise + one->squares);
    set_dual(weights, one, clip(dual, -MOST_PULL / one->noise, MOST_PULL / one->noise));
}

static void forget_model(Ridge *ridge) {
    memset(ridge->weights, 0, sizeof ridge->weights);
    ridge->start = 0;
    for (size_t age = 0; age < ridge->count; age++) ridge->start += (*at_age(ridge, age))->length / ridge->count;
    for (size_t age = 0; age < ridge->count; age++) {
        Example *one = *at_age(ridge, age);
        one->squares -= 2 * pow(one->entries[0].value, 2);
        one->entries[0].value = 0, one->start = ridge->start, one->dual = 0;
    }
    for (int pass = 0; pass < REFIT_PASSES; pass++) {
        for (size_t age = ridge->count; age--;) step(ridge->weights, *at_age(ridge, age));
    }
}

/* It takes over `example`, which has room for the intercepts. */
static void ridge_learn(Ridge *ridge, Example *example, uint32_t client) {
    const uint32_t seed = (uint32_t)++ridge->learnt, period = mix((uint32_t)(ridge->learnt / PERIOD), 1);
    const uint32_t llm = example->llm;
    const Entry intercepts[INTERCEPTS] = {{0, .7f}, {llm, .35f}, {client, .25f}, {period, .22f}, {period ^ llm, .11f}};
    memcpy(example->entries + example->count, intercepts, sizeof intercepts);
    example->count += INTERCEPTS, example->dual = example->squares = 0;
    for (size_t i = 0; i < example->count; i++) example->squares += 2 * pow(example->entries[i].value, 2);
    ridge->count++, ridge->entries += example->count;
    *at_age(ridge, 0) = example;
    for (uint32_t i = 0; i <= STEPS; i++) {
        const uint64_t draw = i ? mix(seed, i) >> 16 : 0;
        step(ridge->weights, *at_age(ridge, (size_t)(draw * draw * ridge->count >> 32)));
    }
    while (ridge->count > MAX_EXAMPLES || ridge->entries > MAX_ENTRIES) {
        Example *oldest = *at_age(ridge, ridge->count - 1);
        set_dual(ridge->weights, oldest, 0);
        ridge->entries -= oldest->count, ridge->count--, ridge->oldest = (ridge->oldest + 1) % (MAX_EXAMPLES + 1);
        PyMem_Free(oldest);
    }
}

/* calibration.py */

#define SKEW 0.25
#define MOST_ERROR 3.0
#define FIRST_VARIANCE 0.6
#define LEAST_VARIANCE 0.01
#define PRIOR 0.009
#define WANDER 0.8e-5
#define DRIFT_RATE 0.05
#define DRIFT_LIMIT (8 * DRIFT_RATE / (2 - DRIFT_RATE))
#define DOUBT 0.4
#define SLACK 0.13
#define SETTLING 0.002
#define RECENT_DECAY 0.975
#define LASTING_DECAY 0.997
#define MOST_TRUST 1.3
#define MOST_RISE 0.2
enum { VARIANCE_ANSWERS = 40, MOVING_ANSWERS = 100 };
enum { ALL, LLM, CONTEXT, PAIR, CLIENT, GROUPS };

typedef struct {
    double value, served, variance, drift, noise, answers, moving_until;
} Level;

typedef struct {
    double products, squares, lasting_products, lasting_squares;
} Trust;

typedef struct {
    double answers, variance, mean_ratio, bias, squares, run, usual_tokens, p90_shift;
} Spread;

static double variance_with(double variance, double error, double answers) {
    return variance + (error * error + LEAST_VARIANCE - variance) / fmin(answers + 5, VARIANCE_ANSWERS);
}

static void share_error(Level *const *levels, double error) {
    const double noise = levels[CLIENT]->noise, deviation = sqrt(noise);
    double total = noise;
    Level *drifted = NULL;
    error = clip(error, -2 * deviation, 2 * deviation);
    for (int i = 0; i < GROUPS; i++) {
        Level *level = levels[i];
        level->drift += DRIFT_RATE * (error / deviation - level->drift), level->variance += WANDER;
        level->noise = variance_with(level->noise, error - level->drift * deviation, ++level->answers);
        if (level->drift * level->drift > DRIFT_LIMIT) drifted = level;
    }
    if (drifted) {
        drifted->variance = fmax(drifted->variance, DOUBT * fmin(noise, FIRST_VARIANCE));
        drifted->moving_until = drifted->answers + MOVING_ANSWERS;
        for (int i = 0; i < GROUPS; i++) levels[i]->drift /= 2, levels[i]->served = levels[i]->value;
    }
    for (int i = 0; i < GROUPS; i++) total += levels[i]->variance;
    for (int i = 0; i < GROUPS; i++) {
        Level *level = levels[i];
        const double gain = level->variance / total;
        const double slack = level->answers < level->moving_until ? 0 : SLACK * deviation;
        level->value += gain * error, level->variance *= 1 - gain;
        level->served = level->value + clip((level->served - level->value) * (1 - SETTLING / noise), -slack, slack);
    }
}

static double trust_given(Trust trust, double prior) {
    const double recent = (trust.products + prior) / (trust.squares + 1);
    const double lasting = (trust.lasting_products + prior) / (trust.lasting_squares + 1);
    return clip(fmin(recent, lasting), 0, MOST_TRUST);
}

static void trust_learn(Trust *trust, double correction, double error) {
    const double product = correction * error, square = correction * correction;
    trust->products = trust->products * RECENT_DECAY + product;
    trust->squares = trust->squares * RECENT_DECAY + square;
    trust->lasting_products = trust->lasting_products * LASTING_DECAY + product;
    trust->lasting_squares = trust->lasting_squares * LASTING_DECAY + square;
}

static void spread_learn(Spread *spread, double median, double error, double p90_lead, double weight) {
    const int beyond = error > log(spread->mean_ratio) + p90_lead + spread->p90_shift;
    const double answers = ++spread->answers, p90_step = fmax(3 / (answers + 10), 0.03) * (beyond ? 0.9 : -0.1);
    const double miss = exp(error) / spread->mean_ratio - 1, tokens = exp(median);
    const double clipped = clip(error, -MOST_ERROR, MOST_ERROR);
    double rate, steady;
    spread->variance = variance_with(spread->variance, clipped, answers);
    steady = 1 / (1 + pow(spread->run * spread->run / (0.4 * spread->variance), 2));
    spread->run += 0.25 * (clipped - spread->run);
    spread->p90_shift = clip(spread->p90_shift + steady * p90_step, -MOST_ERROR, MOST_ERROR);
    spread->bias += DRIFT_RATE * (fmin(miss, 8) - spread->bias);
    spread->squares += DRIFT_RATE * (pow(fmin(miss, 8), 2) - spread->squares);
    rate = 1 / fmin(answers + 200 * fmin(spread->variance, 1 / spread->variance), 400);
    if (spread->variance < 0.5) rate = fmax(rate, 0.2 * pow(spread->bias * spread->bias / (spread->squares + 1e-4), 3));
    spread->usual_tokens += (tokens - spread->usual_tokens) / fmin(answers, 50);
    rate *= steady * fmin(tokens / spread->usual_tokens, 4);
    spread->mean_ratio *= 1 + weight * clip(rate * miss, -0.5, MOST_RISE);
}

static double width_of(Spread spread) { return 0.55 * sqrt(spread.variance); }

static double chance_above(Spread spread, double error) { return 0.5 - 0.5 * tanh(error / width_of(spread) / 2); }

/* correction.py */

enum { OFFSET = 8, SETS = 2048, WAYS = 4, SIZES = 8, DENSE = SIZES + 1 };
enum { FIRST_ANSWERS = 50, CENTRE_ANSWERS = 20, TRUST_ANSWERS = 25, MEAN_ANSWERS = 60, INHERITED_ANSWERS = 3 };
enum { HANDOVER_ANSWERS = 40, FEWEST_TO_HAND_OVER = 10, OWN_SPREAD_ANSWERS = 50 };
#define GROSS 0.9
#define WILD 2.5
#define MOST_BEYOND_CUT 1.2
#define OUTLIER 1.5
#define PREDICTED 0.45
#define RATIO_DECAY 0.973

typedef struct {
    Level level;
    double centre, mean_correction, corrections, handover, actual, predicted;
    double examples; /* those that `change_model` has averaged */
} Fit;

static const Fit NEW_FIT = {.level = {.variance = PRIOR, .noise = FIRST_VARIANCE}};

typedef struct {
    uint32_t key;
    double answers, used; /* a group with no answers is a free place */
    Spread spread;
    Fit fit;
    Trust trust;
    double centre[SIZES];
} Group;

typedef struct {
    PyObject_HEAD
    Ridge ridge;
    Group all, groups[SETS * WAYS];
    double held, uses;
} Correction;

typedef struct {
    const char *hashed;
    Py_ssize_t bytes;
    double sizes[SIZES];
    unsigned int keys[GROUPS];
    double predicted, p90_lead;
} Features;

typedef struct {
    Entry dense[DENSE];
    double correction, centred, plain, median, lag;
    Spread spread;
} Estimate;

static double tokens_of(double length) {
    const double shifted = exp(fmin(length, 20));
    return fmax(shifted - OFFSET, shifted / (OFFSET + 1));
}

static int to_features(PyObject *tuple, void *address) {
    Features *to = address;
    double *s = to->sizes;
    if (!PyArg_ParseTuple(tuple, "y#(dddddddd)IIIdd", &to->hashed, &to->bytes, s, s + 1, s + 2, s + 3, s + 4, s + 5,
                          s + 6, s + 7, &to->keys[LLM], &to->keys[CONTEXT], &to->keys[CLIENT], &to->predicted,
                          &to->p90_lead)) {
        return 0;
    }
    to->keys[PAIR] = mix(to->keys[LLM], to->keys[CONTEXT]);
    return 1;
}

static Group *find(Correction *self, uint32_t key) {
    Group *set = self->groups + key % SETS * WAYS;
    for (Group *group = set; group < set + WAYS; group++) {
        if (group->answers && group->key == key) return group;
    }
    return NULL;
}

static Group *count_in(Correction *self, uint32_t key, const Group *wider) {
    Group *set = self->groups + key % SETS * WAYS, *group = find(self, key);
    if (!group) {
        group = set;
        for (int way = 1; way < WAYS; way++) group = set[way].used < group->used ? set + way : group;
        *group = (Group){.key = key, .spread = wider->spread, .fit = NEW_FIT};
        group->fit.mean_correction = wider->fit.mean_correction;
        group->fit.corrections = fmin(wider->fit.corrections, INHERITED_ANSWERS);
    }
    group->answers++, group->used = ++self->uses;
    return group;
}

static double start_of(const Correction *self, const Features *request) {
    return self->ridge.start ? self->ridge.start : request->predicted;
}

static Estimate estimate(Correction *self, const Features *request) {
    const Group *groups[GROUPS] = {&self->all}, *usual;
    const uint32_t context = request->keys[CONTEXT];
    const float *weights = self->ridge.weights;
    const Fit *fit;
    double trust = 1;
    Estimate found = {.plain = request->predicted - SKEW};
    for (int i = LLM; i < GROUPS; i++) groups[i] = find(self, request->keys[i]);
    usual = groups[CONTEXT] ? groups[CONTEXT] : &self->all;
    for (uint32_t i = 0; i < DENSE; i++) found.dense[i].key = mix(i, 2);
    if (usual->fit.level.answers) found.dense[0].value = (float)(PREDICTED * (request->predicted - usual->fit.centre));
    for (int i = 0; i < SIZES && usual->answers; i++) {
        found.dense[i + 1].value = (float)(request->sizes[i] - usual->centre[i]);
    }
    found.correction = start_of(self, request) - request->predicted + dot(weights, found.dense, DENSE, context) +
                       dot(weights, (const Entry *)request->hashed, (size_t)request->bytes / sizeof(Entry), context);
    for (int i = 0; i < GROUPS; i++) {
        if (!groups[i]) continue;
        found.plain += groups[i]->fit.level.value;
        found.lag += groups[i]->fit.level.value - groups[i]->fit.level.served;
        trust = trust_given(groups[i]->trust, trust);
    }
    fit = groups[PAIR] ? &groups[PAIR]->fit : &usual->fit;
    if (fit->corrections) {
        found.centred = found.correction - fit->mean_correction;
    } else if (fit->handover) {
        found.plain += found.correction;
    }
    trust *= self->all.answers / (self->all.answers + TRUST_ANSWERS);
    found.median = found.plain + trust * found.centred;
    found.spread = (groups[CLIENT] && groups[CLIENT]->answers >= OWN_SPREAD_ANSWERS ? groups[CLIENT] : usual)->spread;
    return found;
}

static PyObject *predict(PyObject *object, PyObject *args) {
    Correction *self = (Correction *)object;
    Features request;
    Estimate found;
    double medium, longest, median, mean, p90;
    if (!PyArg_ParseTuple(args, "O&(dd)", to_features, &request, &medium, &longest)) return NULL;
    found = estimate(self, &request), median = found.median - self->held;
    mean = median + log(found.spread.mean_ratio) - found.lag;
    p90 = mean + fmax(found.lag + request.p90_lead + found.spread.p90_shift, 0);
    return Py_BuildValue("dddd", tokens_of(mean), tokens_of(p90),
                         chance_above(found.spread, log(medium + OFFSET) - median),
                         chance_above(found.spread, log(longest + OFFSET) - median));
}

static double common_level(const Correction *self) {
    double sum = self->all.fit.level.served * self->all.answers, mean;
    for (int i = 0; i < SETS * WAYS; i++) sum += self->groups[i].fit.level.served * self->groups[i].answers;
    mean = sum / self->all.answers + log(self->all.spread.mean_ratio) - SKEW;
    return mean * clip(2 - fabs(mean) / GROSS, 0, 1);
}

static void learn_means(Fit *fit, double predicted, double correction, double length, double weight) {
    const double decay = pow(RATIO_DECAY, weight);
    const double change = (correction - fit->mean_correction) / fmin(++fit->corrections, MEAN_ANSWERS);
    if (fit->level.answers <= CENTRE_ANSWERS) fit->centre += (predicted - fit->centre) / fit->level.answers;
    fit->mean_correction += change;
    if (fit->handover) fit->handover--, fit->level.value += change, fit->level.served += change;
    fit->actual = fit->actual * decay + weight * tokens_of(length);
    fit->predicted = fit->predicted * decay + weight * tokens_of(predicted);
}

static PyObject *learn(PyObject *object, PyObject *args) {
    Correction *self = (Correction *)object;
    Group *groups[GROUPS] = {&self->all};
    Level *levels[GROUPS];
    Features request;
    Estimate found;
    Example *example;
    double tokens, error, drawn, length, weight;
    size_t hashed;
    int cut_off;
    if (!PyArg_ParseTuple(args, "O&dp", to_features, &request, &tokens, &cut_off)) return NULL;
    found = estimate(self, &request), error = drawn = log(tokens + OFFSET) - found.median;
    if (cut_off) {
        const double tail = fmax(chance_above(found.spread, error), 1e-6), width = width_of(found.spread);
        const double draw = (mix((uint32_t)fmod(self->all.answers, 0x1p32), 3) + 1.0) / 0x1p32;
        const double most = fmax(log(tokens + OFFSET), request.predicted) + MOST_BEYOND_CUT - found.median;
        if (tail > 0.9) Py_RETURN_NONE;
        drawn = fmax(width * log(1 / (tail * draw) - 1), error), error -= width * log1p(-tail) / tail;
        error = fmin(error, most), drawn = fmin(drawn, most);
    }
    length = found.median + error, hashed = (size_t)request.bytes / sizeof(Entry);
    if (!(example = PyMem_Malloc(sizeof(Example) + (DENSE + hashed + INTERCEPTS) * sizeof(Entry)))) {
        return PyErr_NoMemory();
    }
    memcpy(example->entries, found.dense, sizeof found.dense);
    memcpy(example->entries + DENSE, request.hashed, hashed * sizeof(Entry));
    example->count = DENSE + hashed, example->context = request.keys[CONTEXT], example->llm = request.keys[LLM];
    example->length = length, example->start = start_of(self, &request);

    self->all.answers++;
    for (int i = LLM; i < GROUPS; i++) groups[i] = count_in(self, request.keys[i], groups[i > CONTEXT ? CONTEXT : ALL]);
    for (int i = 0; i < GROUPS; i++) levels[i] = &groups[i]->fit.level;
    share_error(levels, error);
    weight = pow(fmin(WILD / levels[CLIENT]->noise, 1), 4);
    for (int i = 0; i < GROUPS; i++) {
        Group *group = groups[i];
        trust_learn(&group->trust, found.centred, found.median - found.plain + clip(error, -OUTLIER, OUTLIER));
        for (int size = 0; size < SIZES && group->answers <= CENTRE_ANSWERS; size++) {
            group->centre[size] += (request.sizes[size] - group->centre[size]) / group->answers;
        }
        learn_means(&group->fit, request.predicted, found.correction, found.median + fmin(drawn, MOST_ERROR), weight);
    }
    spread_learn(&self->all.spread, found.median, drawn, request.p90_lead, weight);
    spread_learn(&groups[CONTEXT]->spread, found.median, drawn, request.p90_lead, weight);
    if (groups[CLIENT]->answers <= OWN_SPREAD_ANSWERS && weight == 1) {
        groups[CLIENT]->spread = groups[CONTEXT]->spread;
    } else {
        spread_learn(&groups[CLIENT]->spread, found.median, drawn, request.p90_lead, 1);
    }
    example->noise = fmax(levels[CLIENT]->noise, 1);
    ridge_learn(&self->ridge, example, request.keys[CLIENT]);
    self->held = self->all.answers < FIRST_ANSWERS ? common_level(self) : 0;
    Py_RETURN_NONE;
}

static PyObject *scale(PyObject *object, PyObject *args) {
    Correction *self = (Correction *)object;
    const Group *group;
    const Fit *fit;
    unsigned int llm;
    double prior;
    if (!PyArg_ParseTuple(args, "I", &llm)) return NULL;
    group = find(self, llm), fit = group && group->fit.predicted ? &group->fit : &self->all.fit;
    if (!fit->predicted) return PyFloat_FromDouble(1);
    prior = 4 * pow(RATIO_DECAY, fit->level.answers) * fit->predicted / fit->level.answers;
    return PyFloat_FromDouble((fit->actual + prior) / (fit->predicted + prior));
}

static PyObject *change_model(PyObject *object, PyObject *unused) {
    Correction *self = (Correction *)object;
    Ridge *ridge = &self->ridge;
    self->all.fit = NEW_FIT;
    for (int i = 0; i < SETS * WAYS; i++) self->groups[i].fit = NEW_FIT;
    forget_model(ridge);
    for (size_t age = 0; age < ridge->count; age++) {
        const Example *one = *at_age(ridge, age);
        Group *pair = find(self, mix(one->llm, one->context));
        if (pair && pair->answers >= FEWEST_TO_HAND_OVER && pair->fit.examples < LEVEL_EXAMPLES) {
            const double fitted = one->start + dot(ridge->weights, one->entries, one->count - INTERCEPTS, one->context);
            Level *level = &pair->fit.level;
            level->value += (one->length - fitted + SKEW - level->value) / ++pair->fit.examples;
            level->served = level->value, pair->fit.handover = HANDOVER_ANSWERS;
        }
    }
    Py_RETURN_NONE;
}

static PyObject *answers(PyObject *object, PyObject *unused) {
    return PyLong_FromDouble(((Correction *)object)->all.answers);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Correction *self = (Correction *)type->tp_alloc(type, 0);
    if (self) self->all = (Group){.spread = {0, FIRST_VARIANCE, exp(SKEW)}, .fit = NEW_FIT};
    return (PyObject *)self;
}

static void dealloc(PyObject *object) {
    Ridge *ridge = &((Correction *)object)->ridge;
    PyTypeObject *type = Py_TYPE(object);
    for (size_t age = 0; age < ridge->count; age++) PyMem_Free(*at_age(ridge, age));
    type->tp_free(object);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"predict", predict, METH_VARARGS, NULL}, {"learn", learn, METH_VARARGS, NULL},
    {"scale", scale, METH_VARARGS, NULL},     {"change_model", change_model, METH_NOARGS, NULL},
    {"answers", answers, METH_NOARGS, NULL},  {NULL, NULL, 0, NULL},
};

static PyType_Slot type_slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0, NULL}};

static PyType_Spec spec = {
    "outlen.model.adapting._kernel.Correction", sizeof(Correction), 0, Py_TPFLAGS_DEFAULT, type_slots,
};

static int add_type(PyObject *module) {
    PyObject *type = PyType_FromModuleAndSpec(module, &spec, NULL);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}

static PyMethodDef functions[] = {{"hash_words", hash_words, METH_O, NULL}, {NULL, NULL, 0, NULL}};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_type}, {0, NULL}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "outlen.model.adapting._kernel", .m_methods = functions, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }

/* Predict an answer's length from C:  ./predict lexical19.onnx "Plan a week of dinners"
 * With no prompt, all of standard input is the prompt. ../README.md has the build command. */
#define _POSIX_C_SOURCE 200112L /* for setenv */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"
#include "outlen_lexical19.h"

static const OrtApi *ort;

static void fail(const char *message) {
    fprintf(stderr, "Error: %s\n", message);
    exit(1);
}

static void check(OrtStatus *status) {
    if (status) fail(ort->GetErrorMessage(status));
}

/* Safe to call from many threads on one session. */
static void predict(OrtSession *session, const OrtMemoryInfo *memory, const char *prompt, size_t size) {
    static const char *const labels[] = {"short", "medium", "long"};
    static const char *const input_names[] = {"float_input"};
    static const char *const output_names[] = {"label", "probabilities", "expected_tokens", "p90_tokens"};
    static const int64_t shape[] = {1, OUTLEN_LEXICAL19_COUNT};
    float features[OUTLEN_LEXICAL19_COUNT];
    OrtValue *input, *outputs[4] = {NULL};
    void *data[4];

    outlen_lexical19(prompt, size, features);
    check(ort->CreateTensorWithDataAsOrtValue(memory, features, sizeof features, shape, 2,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
    check(ort->Run(session, NULL, input_names, (const OrtValue *const *)&input, 1, output_names, 4, outputs));
    for (int i = 0; i < 4; i++) check(ort->GetTensorMutableData(outputs[i], &data[i]));

    const int64_t label = *(int64_t *)data[0];
    const float *p = data[1];
    if (label < 0 || label > 2) fail("This is not an outlen model: its label is not 0, 1 or 2.");
    printf("{\"label\": \"%s\", \"probabilities\": [%.9g, %.9g, %.9g], "
           "\"expected_tokens\": %.9g, \"p90_tokens\": %.9g}\n",
           labels[label], p[0], p[1], p[2], *(float *)data[2], *(float *)data[3]);

    for (int i = 0; i < 4; i++) ort->ReleaseValue(outputs[i]);
    ort->ReleaseValue(input);
}

static char *read_all(FILE *file, size_t *size) {
    char *text = NULL;
    *size = 0;
    for (size_t room = 4096; !feof(file); room *= 2) {
        if (!(text = realloc(text, room))) fail("Out of memory.");
        *size += fread(text + *size, 1, room - *size, file);
        if (ferror(file)) fail("Cannot read standard input.");
    }
    return text;
}

int main(int argc, char **argv) {
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtMemoryInfo *memory;
    if (argc < 2) {
        fputs("Usage: predict lexical19.onnx [PROMPT...]\n", stderr);
        return 2;
    }

    setenv("ORT_DISABLE_TELEMETRY", "1", 0);
    if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION))) fail("libonnxruntime is older than its header.");
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "outlen", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1)); /* the model is too small to gain from more */
    check(ort->CreateSession(env, argv[1], options, &session));
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));

    for (int i = 2; i < argc; i++) predict(session, memory, argv[i], strlen(argv[i]));
    if (argc == 2) {
        size_t size;
        char *prompt = read_all(stdin, &size);
        predict(session, memory, prompt, size);
        free(prompt);
    }

    ort->ReleaseMemoryInfo(memory);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}

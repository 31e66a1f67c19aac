/* Predict an answer's length from C:  ./predict request.weights "Plan a week of dinners" llm=llama3.1:8b */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "outlen.h"

#define USAGE "Usage: predict WEIGHTS PROMPT [system=TEXT] [tools=NAMES] [last_tools=NAMES] [counts=N,N,...]\n" \
              "                              [llm=NAME] [thinking=0|1] [max_tokens=N]\n"

static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    long end = file && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    void *bytes = end >= 0 && !fseek(file, 0, SEEK_SET) ? malloc((size_t)end + 1) : NULL;
    if (bytes) *size = fread(bytes, 1, (size_t)end, file);
    if (file) fclose(file);
    return bytes;
}

/* What follows "name=" in the argument, or NULL. */
static char *value_of(char *argument, const char *name) {
    const size_t size = strlen(name);
    return !strncmp(argument, name, size) && argument[size] == '=' ? argument + size + 1 : NULL;
}

static outlen_text text(const char *string) { return (outlen_text){string, strlen(string)}; }

static int set_field(outlen_request *request, char *argument) {
    char *value;
    if ((value = value_of(argument, "system"))) request->system = text(value);
    else if ((value = value_of(argument, "tools"))) request->tools = text(value);
    else if ((value = value_of(argument, "last_tools"))) request->last_tools = text(value);
    else if ((value = value_of(argument, "llm"))) request->llm = text(value);
    else if ((value = value_of(argument, "thinking"))) request->thinking = atoi(value);
    else if ((value = value_of(argument, "max_tokens"))) request->counts[OUTLEN_MAX_TOKENS] = strtof(value, NULL);
    else if ((value = value_of(argument, "counts"))) {
        for (int i = 0; i < OUTLEN_COUNTS; i++) request->counts[i] = strtof(value + (*value == ','), &value);
    }
    return value != NULL;
}

int main(int argc, char **argv) {
    static const char *const labels[] = {"short", "medium", "long"};
    outlen_model model;
    size_t size = 0;
    if (argc < 3) return fputs(USAGE, stderr), 2;
    outlen_request request = outlen_prompt(argv[2], strlen(argv[2]));
    for (int i = 3; i < argc; i++) {
        if (!set_field(&request, argv[i])) return fputs(USAGE, stderr), 2;
    }

    void *file = read_file(argv[1], &size);
    const char *problem = file ? outlen_load(&model, file, size) : "it cannot be read";
    if (problem) {
        fprintf(stderr, "Error: %s is refused: %s.\n", argv[1], problem);
    } else {
        const outlen_prediction said = outlen_predict(&model, &request);
        printf("{\"label\": \"%s\", \"probabilities\": [%.9g, %.9g, %.9g], "
               "\"expected_tokens\": %.9g, \"p90_tokens\": %.9g}\n",
               labels[said.label], said.probabilities[0], said.probabilities[1], said.probabilities[2],
               said.expected_tokens, said.p90_tokens);
    }
    free(file); /* only now, since the model points into it */
    return problem != NULL;
}

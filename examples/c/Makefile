# ORT is the prefix that holds ONNX Runtime's include/ and lib/.
ORT ?= /usr/local
FEATURES ?= ../../features
CFLAGS ?= -std=c99 -O2 -Wall -Wextra
# Release archives, distributions and conda-forge each put the header in another folder.
ORT_HEADER = $(firstword $(shell find "$(ORT)/include" -name onnxruntime_c_api.h))

predict: predict.c $(FEATURES)/outlen_lexical19.h
	$(if $(ORT_HEADER),,$(error There is no onnxruntime_c_api.h under $(ORT)/include. Run: make ORT=PREFIX))
	$(CC) $(CFLAGS) -I"$(FEATURES)" -isystem "$(dir $(ORT_HEADER))" predict.c -o $@ \
		-L"$(ORT)/lib" -Wl,-rpath,"$(abspath $(ORT))/lib" -lonnxruntime

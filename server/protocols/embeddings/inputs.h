// From a request's texts and ids to the inputs of a pooling model, each of which is one prompt.
#pragma once

#include "server/output/protocol.h"

// A field that holds one input, or a list of them.
typedef struct {
    const char *name;
    const json_t *value;
    size_t count;
    bool is_list;
} InputField;

// How a request's inputs are read. It borrows from the body.
typedef struct {
    const ServedModel *model;
    Request *request;
    PoolingRequest pooling; // What they all share.
    Slice prefix;           // One of the model's prompts, which goes before a text.
    size_t prefix_tokens;
    bool is_raw;        // The client writes the special tokens, so none is added and any is parsed.
    size_t token_count; // Of the inputs so far.
} InputReader;

// Reads the fields that the routes share: truncation, the activation, the prompt and scheduling.
Status input_reader_open(const ServedModel *model, const json_t *body, Request *request,
                         InputReader *reader, ApiError *error);
// `name` is the field that has the number.
Status input_reader_set_dimensions(InputReader *reader, const json_t *body, const char *name,
                                   ApiError *error);
// Takes the prompt that `prompt_name` or `input_type` asks for, in place of the model's default.
Status input_reader_set_prompt(InputReader *reader, const json_t *body, ApiError *error);

// The field must be there, and have from one input to as many as --max-choices.
Status input_field_read(const InputReader *reader, const json_t *body, const char *name,
                        InputField *field, ApiError *error);
const json_t *input_field_get(const InputField *field, size_t index);
// An input that must be a string, or an object that has one as its `text`.
Status input_field_text(const InputField *field, size_t index, Slice *text, ApiError *error);
// Makes a 400 of a call that failed with `status` and wrote `error->cause`, and names the input.
Status input_field_blame(const InputField *field, size_t index, Status status, ApiError *error);

// Gives the request room for so many inputs.
void inputs_expect(InputReader *reader, const InputField *blamed, size_t count);
// Appends the ids of a text, after the reader's prefix if it `leads`, and with no frame.
Status inputs_encode(const InputReader *reader, Slice text, bool leads, TokenList *tokens,
                     Error *error);
// The `most` tokens that truncation would keep, as a view of `tokens`.
TokenList inputs_keep(const InputReader *reader, const TokenList *tokens, size_t most);
// Adds the next input, empty.
Prompt *inputs_begin(InputReader *reader);
// Once it has its tokens: refuses it if it has none or too many.
Status inputs_end(InputReader *reader, Error *error);

// Adds each of a field's texts or lists of ids. A text keeps at most `most` tokens of its own, if
// that is not 0.
Status inputs_add_all(InputReader *reader, const InputField *field, size_t most, ApiError *error);

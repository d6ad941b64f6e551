#include <fnmatch.h>

#include "config/base/memory.h"
#include "engine/quantize/describe.h"
#include "engine/text/chat/chat_template.h"
#include "engine/text/tokenizer/gguf_extras.h"
#include "engine/text/tokenizer/gguf_schemes.h"

#define KEY(name) "tokenizer.ggml." name

typedef struct {
    const Tokenizer *tokenizer; // Built from the description, which is therefore sound.
    const TokenizerDescription *description;
    const ModelShape *shape;
    const Log *log;
    GgufHeader *header;
    bool needs_extras;
} Writer;

static void note_loss(Writer *writer, const char *what) {
    writer->needs_extras = true;
    log_warning(writer->log,
                "GGUF cannot describe %s, so that goes in an entry that only Pagoda reads", what);
}

static GgufTokenType type_of_spelling(const Writer *writer, const char *spelling) {
    bool is_byte =
        writer->description->bpe.byte_fallback && fnmatch("<0x[0-9A-F][0-9A-F]>", spelling, 0) == 0;
    return is_byte ? GGUF_TOKEN_BYTE : GGUF_TOKEN_NORMAL;
}

// The model may have more rows than the tokenizer has tokens, and GGUF wants a token for each.
static void add_tokens(Writer *writer) {
    const TokenizerDescription *description = writer->description;
    json_t *tokens = json_array();
    json_t *types = json_array();
    for (size_t id = 0; id < (size_t)writer->shape->vocabulary; id++) {
        Slice spelling = id < description->spelling_count ? description->spellings[id] : (Slice){0};
        bool is_used = spelling.length > 0;
        json_array_append_new(tokens, is_used ? json_stringn(spelling.data, spelling.length)
                                              : json_sprintf("[PAD%zu]", id));
        json_array_append_new(types, json_integer(is_used ? type_of_spelling(writer, spelling.data)
                                                          : GGUF_TOKEN_UNUSED));
    }
    bool has_options = false;
    for (size_t i = 0; i < description->added_count; i++) {
        const AddedToken *token = &description->added[i];
        GgufTokenType type = token->id == description->bpe.unknown ? GGUF_TOKEN_UNKNOWN
                             : token->special                      ? GGUF_TOKEN_CONTROL
                                                                   : GGUF_TOKEN_USER_DEFINED;
        json_array_set_new(tokens, token->id,
                           json_stringn(token->spelling.data, token->spelling.length));
        json_array_set_new(types, token->id, json_integer(type));
        has_options |= token->single_word || token->strip_left || token->strip_right ||
                       (token->normalized && !description->decoder.byte_alphabet &&
                        description->normalizer_count > 0);
    }
    if (has_options) {
        note_loss(writer, "an added token's single_word, lstrip, rstrip or normalized");
    }
    gguf_header_add(writer->header, KEY("tokens"), GGUF_STRING, tokens);
    gguf_header_add(writer->header, KEY("token_type"), GGUF_I32, types);
}

static json_t *spell_merge(Slice left, Slice right) {
    return json_pack("s%+%+%", left.data, left.length, " ", (size_t)1, right.data, right.length);
}

// tiktoken has no list of merges. Any two tokens that spell a third are one, in the third's order.
static void list_cuts(const Writer *writer, json_t *merges) {
    for (size_t id = 0; id < writer->description->spelling_count; id++) {
        Slice spelling = writer->description->spellings[id];
        for (size_t cut = 1; cut < spelling.length; cut++) {
            Slice left = {spelling.data, cut};
            Slice right = {spelling.data + cut, spelling.length - cut};
            if (tokenizer_find(writer->tokenizer, left) >= 0 &&
                tokenizer_find(writer->tokenizer, right) >= 0) {
                json_array_append_new(merges, spell_merge(left, right));
            }
        }
    }
}

static void add_merges(const Writer *writer) {
    const BpeDescription *bpe = &writer->description->bpe;
    json_t *merges = json_array();
    for (const Merge *merge = bpe->merges; merge < bpe->merges + bpe->merge_count; merge++) {
        json_array_append_new(merges, spell_merge(merge->left, merge->right));
    }
    if (bpe->ranks_by_id) {
        list_cuts(writer, merges);
    }
    gguf_header_add(writer->header, KEY("merges"), GGUF_STRING, merges);
}

static Status add_byte_level(Writer *writer, Error *error) {
    TokenizerDescription other = *writer->description;
    other.bpe.ignore_merges = !other.bpe.ignore_merges;
    const GgufScheme *exact = gguf_scheme_of(writer->description);
    const GgufScheme *scheme = exact != NULL ? exact : gguf_scheme_of(&other);
    if (scheme == NULL) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF has no name for this normalizer, pre_tokenizer and ignore_merges");
    }
    if (exact == NULL) {
        note_loss(writer, "ignore_merges with this pre_tokenizer");
    }
    gguf_header_add(writer->header, KEY("model"), GGUF_STRING, json_string("gpt2"));
    gguf_header_add(writer->header, KEY("pre"), GGUF_STRING, json_string(scheme->name));
    add_merges(writer);
    return STATUS_OK;
}

// A token scores the higher, the earlier the first merge that makes it.
static json_t *score_tokens(const Writer *writer) {
    const BpeDescription *bpe = &writer->description->bpe;
    json_t *scores = json_array();
    for (int32_t id = 0; id < writer->shape->vocabulary; id++) {
        json_array_append_new(scores, json_integer(-(json_int_t)bpe->merge_count));
    }
    Bytes joined = {0};
    for (size_t i = bpe->merge_count; i-- > 0;) {
        bytes_consume(&joined, joined.length);
        bytes_append(&joined, bpe->merges[i].left.data, bpe->merges[i].left.length);
        bytes_append(&joined, bpe->merges[i].right.data, bpe->merges[i].right.length);
        json_array_set_new(scores, tokenizer_find(writer->tokenizer, bytes_slice(&joined)),
                           json_integer(-(json_int_t)i));
    }
    bytes_free(&joined);
    return scores;
}

static Status add_sentence_piece(Writer *writer, Error *error) {
    const TokenizerDescription *description = writer->description;
    if (!description->decoder.space_marks || !description->bpe.byte_fallback) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF needs a byte-level tokenizer, or SentencePiece with byte_fallback");
    }
    bool prepends = false;
    for (size_t i = 0; i < description->normalizer_count; i++) {
        prepends |= description->normalizers[i] == NORMALIZER_PREPEND_MARK;
        if (description->normalizers[i] == NORMALIZER_NFC) {
            note_loss(writer, "NFC");
        } else if (description->normalizers[i] > NORMALIZER_MARK_SPACES) {
            note_loss(writer, "this normalizer");
        }
    }
    for (size_t i = 0; i < description->pre_tokenizer_count; i++) {
        PreTokenizerKind kind = description->pre_tokenizers[i].kind;
        if (kind == PRE_TOKENIZER_PREFIX || kind == PRE_TOKENIZER_PREFIX_FIRST) {
            prepends = true;
            note_loss(writer, "a space that is put before only some texts");
        } else if (kind != PRE_TOKENIZER_MARK_SPACES) {
            note_loss(writer, "how SentencePiece's words are split");
        }
    }
    // Gemma's merges make added tokens too, which scores cannot say.
    bool is_gemma = !prepends && description->pre_tokenizer_count == 0;
    gguf_header_add(writer->header, KEY("model"), GGUF_STRING,
                    json_string(is_gemma ? "gemma4" : "llama"));
    gguf_header_add(writer->header, KEY("add_space_prefix"), GGUF_BOOLEAN, json_boolean(prepends));
    gguf_header_add(writer->header, KEY("scores"), GGUF_F32, score_tokens(writer));
    if (is_gemma) {
        add_merges(writer);
    }
    return STATUS_OK;
}

static int32_t find_named(const Writer *writer, const char *spelling) {
    int32_t id = spelling != NULL ? tokenizer_find(writer->tokenizer, slice_of(spelling)) : -1;
    return id < writer->shape->vocabulary ? id : -1;
}

static void add_id(const Writer *writer, const char *key, int32_t id) {
    gguf_header_add(writer->header, key, GGUF_U32, id >= 0 ? json_integer(id) : NULL);
}

// llama.cpp reads the single ids, and Pagoda the list too.
static void add_end_tokens(const Writer *writer, int32_t eos) {
    static const char *const other_keys[] = {KEY("eot_token_id"), KEY("eom_token_id")};
    json_t *ids = json_array();
    size_t others = 0;
    for (int32_t i = 0; i < writer->shape->end_token_count; i++) {
        int32_t id = writer->shape->end_tokens[i];
        json_array_append_new(ids, json_integer(id));
        if (id != eos && others < COUNT_OF(other_keys)) {
            add_id(writer, other_keys[others++], id);
        }
    }
    add_id(writer, KEY("eos_token_id"), eos);
    gguf_header_add(writer->header, KEY("eos_token_ids"), GGUF_I32, ids);
}

static Status add_named_tokens(const Writer *writer, Error *error) {
    const TokenizerDescription *description = writer->description;
    const TokenList *before = &description->before;
    const TokenList *after = &description->after;
    if (before->count > 1 || after->count > 1) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "GGUF can put only one token before a prompt, and one after it");
    }
    const NamedTokens *named = &description->named;
    add_id(writer, KEY("bos_token_id"),
           before->count > 0 ? before->ids[0] : find_named(writer, named->bos));
    add_end_tokens(writer, after->count > 0 ? after->ids[0] : find_named(writer, named->eos));
    add_id(writer, KEY("padding_token_id"), find_named(writer, named->pad));
    add_id(writer, KEY("unknown_token_id"), find_named(writer, named->unknown));
    gguf_header_add(writer->header, KEY("add_bos_token"), GGUF_BOOLEAN,
                    json_boolean(before->count));
    gguf_header_add(writer->header, KEY("add_eos_token"), GGUF_BOOLEAN, json_boolean(after->count));
    return STATUS_OK;
}

static Status add_tokenizer(const TokenizerDescription *description, void *context, Error *error) {
    Writer *writer = context;
    writer->description = description;
    if (description->model != SUBWORDS_BPE) {
        return error_set(error, STATUS_UNSUPPORTED, "only a BPE tokenizer can be written as GGUF");
    }
    // An added token that the model has no row for can be in no prompt or reply, and is left out.
    if (description->spelling_count > (size_t)writer->shape->vocabulary) {
        return error_set(error, STATUS_UNSUPPORTED, "has %zu tokens, but the model has only %d",
                         description->spelling_count, writer->shape->vocabulary);
    }
    TRY(description->decoder.byte_alphabet ? add_byte_level(writer, error)
                                           : add_sentence_piece(writer, error));
    add_tokens(writer);
    if (writer->needs_extras && description->source != NULL) {
        gguf_header_add(writer->header, GGUF_TOKENIZER_EXTRAS, GGUF_STRING,
                        gguf_extras_write(description));
    }
    return add_named_tokens(writer, error);
}

static Status add_template(const Writer *writer, const char *folder, const char *path,
                           Error *error) {
    ChatTemplate *chat_template = NULL;
    Status status = chat_template_load(folder, path, tokenizer_named_tokens(writer->tokenizer),
                                       &chat_template, error);
    if (path == NULL && (status == STATUS_NOT_FOUND || status == STATUS_UNSUPPORTED)) {
        log_warning(writer->log, "the file will have no chat template: %s", error->message);
        return STATUS_OK;
    }
    TRY(status);
    const char *for_tools = chat_template_source_for_tools(chat_template);
    gguf_header_add(writer->header, "tokenizer.chat_template", GGUF_STRING,
                    json_string_nocheck(chat_template_source(chat_template)));
    gguf_header_add(writer->header, "tokenizer.chat_template.tool_use", GGUF_STRING,
                    json_string_nocheck(for_tools));
    chat_template_free(chat_template);
    return STATUS_OK;
}

Status describe_text(const char *folder, const Settings *settings, const ModelShape *shape,
                     GgufHeader *header, Error *error) {
    Tokenizer *tokenizer = NULL;
    TRY(tokenizer_load(folder, &tokenizer, error));
    Writer writer = {
        .tokenizer = tokenizer, .shape = shape, .log = &settings->log, .header = header};
    Status status = tokenizer_describe_folder(folder, add_tokenizer, &writer, error);
    if (status == STATUS_OK) {
        status = add_template(&writer, folder, settings->chat_template, error);
    }
    tokenizer_free(tokenizer);
    return status;
}

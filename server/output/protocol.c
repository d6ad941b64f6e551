#include "server/output/protocol.h"

#include "server/request/served_model.h"

int protocol_kinds(const Protocol *protocol) {
    return protocol->pools_with != 0 ? protocol->pools_with : MODEL_GENERATOR;
}

Status protocol_check_model(const Protocol *protocol, const ServedModel *model, ApiError *error) {
    static const char *const uses[][2] = {
        [MODEL_GENERATOR] = {"generates text", "/v1/chat/completions or /v1/completions"},
        [MODEL_EMBEDDER] = {"is an embedder", "/v1/embeddings"},
        [MODEL_RERANKER] = {"is a reranker", "/v1/rerank or /v1/score"},
        [MODEL_CLASSIFIER] = {"is a classifier", "/classify"},
    };
    ModelKind kind = served_model_kind(model);
    if ((protocol_kinds(protocol) & kind) != 0) {
        return STATUS_OK;
    }
    const char *const *use = uses[kind];
    Status status = api_error_set(error, 400, "wrong_model_kind",
                                  "model: \"%s\" %s, and cannot serve %s; use %s", model->name,
                                  use[0], protocol->path, use[1]);
    error->param = "model";
    return status;
}

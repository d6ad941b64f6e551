// The server's certificate and its private key, as PEM text.
#pragma once

#include "config/base/bytes.h"
#include "config/base/status.h"

typedef struct {
    Bytes chain;
    Bytes key;
} TlsIdentity;

// Checks that the two belong together. With no `key_path`, the key is in the certificate's file.
// Call tls_free even if it fails.
Status tls_read(const char *chain_path, const char *key_path, TlsIdentity *identity, Error *error);
void tls_free(TlsIdentity *identity);

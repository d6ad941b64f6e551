// The ledger's rows on their way to PostgreSQL: a line of JSON each, whose members are the columns.
// Those in a spool are a stored format, which later releases deliver too.
#pragma once

#include "config/base/bytes.h"
#include "server/tenants/ledger.h"

void postgres_rows_write(Bytes *lines, const LedgerRow *row);
// Replaces `list` with the lines, as a JSON array.
void postgres_rows_join(Slice lines, Bytes *list);
// Adds to `whole` the lines that are objects, and returns how many others there are. A crash of the
// machine may leave anything at the end of a file.
size_t postgres_rows_sift(Slice lines, Bytes *whole);

nlm_sources = files(
  'call.c',
  'holder.c',
  'journal.c',
  'journal_format.c',
  'leftovers.c',
  'nlm.c',
  'owners.c',
  'recovery.c',
  'request.c',
)

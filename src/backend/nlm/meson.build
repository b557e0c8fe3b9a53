nlm_sources = files(
  'call.c',
  'holder.c',
  'nlm.c',
  'owners.c',
  'recovery.c',
  'request.c',
)
nlm_journal_sources = files('journal.c', 'journal_format.c', 'leftovers.c')

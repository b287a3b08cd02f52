//! The keys that a volume has in a KMS, from before they are stored until after they are removed.
//!
//! One rule keeps keys from leaking: Ceph names a key before the key is stored, and until after the key has been
//! removed. `Provider::store_while` stores a new key. The stored formats have these places for the name:
//!
//! | The key | Is named in | And is removed by |
//! |---|---|---|
//! | Opens the volume or a snapshot, or is about to | The record's `encryption` | A rotation, or `keys` after a delete |
//! | Belongs to an import that has not finished | A side key | `unused_keys` |
//! | Belongs to a hand-back that has not finished | The `handBack` of the volume or snapshot | A delete |
//! | Has been replaced by a hand-back | The record's `handBack` | `unused_keys` |
//! | Is not needed, and the KMS has refused its removal | The pool's directory | `pending_keys` |

pub mod keys;
pub mod pending_keys;
pub mod planned_handles;
pub mod unused_keys;

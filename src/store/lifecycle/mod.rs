//! The life cycle of a volume's image. Only this module writes an image's record.
//!
//! `states` lists every state and every legal transition, and `commit` refuses any other write. `travel` says which
//! fields and metadata keys go along when one image is made from another. The other files have one function for each
//! change that an operation can ask for.
//!
//! Each change is one compare-and-set against the record as the caller has read it. If another process has changed the
//! record meanwhile, the change fails and is not retried, because the caller's checks were about the old record.
//!
//! A change that is safe only under a lock takes that lock's guard as an argument. For the other changes, the
//! compare-and-set is enough.

mod adoption;
mod commit;
mod creation;
mod deletion;
mod migration;
mod revert;
mod states;
mod travel;
mod updates;

pub use adoption::*;
pub use creation::*;
pub use deletion::*;
pub use migration::*;
pub use revert::*;
pub use states::State;
pub use travel::{Journey, carry_record, is_metadata_carried, is_metadata_sent_to_mirrors};
pub use updates::*;

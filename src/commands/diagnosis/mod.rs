//! The commands that look for problems. None of them changes anything.

pub mod bundle;
pub mod doctor;
pub mod inspect;
pub mod machine;
pub mod orphans;

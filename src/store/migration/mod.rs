//! What the records say about a move, and the cutover that ends a move.

pub mod cutover;
pub mod location;

//! Finds volumes by reading whole pools, including their trash.
//!
//! `resolve/` leads from an ID straight to an image, and never looks in the trash. The operations that an admin starts
//! need more: they work on retained volumes, on every image of a pool, and on images that were chosen by their name.
//! Such an operation takes a [`FoundVolume`], which an adapter that has only an ID gets from [`find_by_id`].

mod found_volume;
pub mod membership;
mod pools;
mod search;

pub use found_volume::{FoundVolume, ensure_id_leads_to, ensure_same_image, is_pool_of_handle, session_of};
pub use membership::{Membership, cluster_name_of};
pub use pools::{CatalogEntry, distinct_pools, open_pools, pools_in, read_pool};
pub use search::{SearchResult, find_by_id, search_volumes};

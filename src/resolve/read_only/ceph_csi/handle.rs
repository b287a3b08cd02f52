//! Finds the name of the image that a handle of ceph-csi stands for. The lookup reads the pools that the handle itself
//! leads to, and then the pools that a move may have taken the image to.

use super::located::Located;
use super::moved::{InOwnPool, follow_move};
use super::unmoved::{LocateError, locate_unmoved};
use crate::cephcsi::journal;
use crate::config::Secrets;
use crate::error::{Error, Kind};
use crate::id::CephCsiHandle;
use crate::resolve::read_only::{AttemptedMoves, Lookup, Unresolved};
use crate::session::Backend;

pub enum HandleLocation {
    Found(Box<Located>),
    /// Every place has answered, and none knows the handle.
    Nowhere,
    /// An image has the handle's UUID in its name, but may be somebody's copy.
    Unproven(Error),
}

/// Finds the pool and the name of the handle's image. Returns `None` only if every pool and cluster has answered.
/// `image_name` is the image that the volume's attributes name.
pub fn locate_handle(
    backend: &Backend,
    handle: &CephCsiHandle,
    kind: journal::JournalKind,
    image_name: Option<&str>,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<Option<Located>> {
    match try_locate_handle(backend, handle, kind, image_name, secrets, attempted)? {
        HandleLocation::Found(located) => Ok(Some(*located)),
        HandleLocation::Nowhere => Ok(None),
        HandleLocation::Unproven(error) => Err(error.into()),
    }
}

/// Works like [`locate_handle`], but returns an image that may be a copy as `Unproven`, and not as an error.
pub fn try_locate_handle(
    backend: &Backend,
    handle: &CephCsiHandle,
    kind: journal::JournalKind,
    image_name: Option<&str>,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<HandleLocation> {
    let follow = |in_own_pool: InOwnPool<'_>| follow_move(backend, handle, kind, in_own_pool, secrets, attempted);
    let failure = match locate_unmoved(backend, handle, kind, image_name, secrets) {
        Ok(Some(unmoved)) => {
            let images = unmoved.candidates()?;
            let located = match follow(InOwnPool::Name(&unmoved, &images))? {
                // The image has not moved, so its journal entry still applies.
                Some(chosen) if images.iter().any(|image| chosen.image_id.as_ref() == Some(&image.image_id)) => {
                    Located { image_id: chosen.image_id, ..unmoved }
                }
                Some(moved) => moved,
                None => unmoved,
            };
            return Ok(HandleLocation::Found(Box::new(located)));
        }
        Ok(None) => {
            return match follow(InOwnPool::Nothing)? {
                Some(moved) => Ok(HandleLocation::Found(Box::new(moved))),
                None => Ok(HandleLocation::Nowhere),
            };
        }
        Err(failure) => failure,
    };

    // The handle's own pool has given no answer. A moved original, or a mirrored image, is still the volume.
    let in_own_pool =
        if failure.error().kind() == Kind::Unavailable { InOwnPool::NoAnswer } else { InOwnPool::Refused };
    match follow(in_own_pool) {
        Ok(Some(moved)) => Ok(HandleLocation::Found(Box::new(moved))),
        Err(unfinished @ Unresolved::MoveUnfinished(_)) => Err(unfinished),
        Ok(None) | Err(Unresolved::Failed(_)) => match failure {
            LocateError::Unproven(error) => Ok(HandleLocation::Unproven(error)),
            LocateError::Failed(error) => Err(error.into()),
        },
    }
}

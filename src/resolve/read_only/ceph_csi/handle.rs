//! From a handle of ceph-csi to the name of its image: first where the handle itself leads, and then where a move may
//! have taken the image.

use super::located::Located;
use super::moved::{InOwnPool, follow_move};
use super::unmoved::{Doubt, locate_unmoved};
use crate::cephcsi::journal;
use crate::config::Secrets;
use crate::error::{Error, Kind};
use crate::id::Handle;
use crate::resolve::read_only::{AttemptedMoves, Lookup, Unresolved};
use crate::session::Backend;

pub enum HandleLocation {
    Found(Box<Located>),
    /// Every place has answered, and none knows the handle.
    Nowhere,
    /// An image has the handle's UUID in its name, but may be somebody's copy.
    Unproven(Error),
}

/// Returns `None` only if every place has answered. `image_name` is the image that the volume's attributes name.
pub fn locate_handle(
    backend: &Backend,
    handle: &Handle,
    kind: journal::Kind,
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

/// Like [`locate_handle`], for a caller that does not treat an unproven image as an error.
pub fn try_locate_handle(
    backend: &Backend,
    handle: &Handle,
    kind: journal::Kind,
    image_name: Option<&str>,
    secrets: &Secrets,
    attempted: &AttemptedMoves,
) -> Lookup<HandleLocation> {
    let follow = |in_own_pool: InOwnPool<'_>| follow_move(backend, handle, kind, in_own_pool, secrets, attempted);
    let doubt = match locate_unmoved(backend, handle, kind, image_name, secrets) {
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
        Err(doubt) => doubt,
    };

    // The handle's own pool has given no answer. A moved original, or a mirrored image, is the volume all the same.
    let in_own_pool = if doubt.error().kind() == Kind::Unavailable { InOwnPool::NoAnswer } else { InOwnPool::Refused };
    match follow(in_own_pool) {
        Ok(Some(moved)) => Ok(HandleLocation::Found(Box::new(moved))),
        Err(unfinished @ Unresolved::MoveUnfinished(_)) => Err(unfinished),
        Ok(None) | Err(Unresolved::Failed(_)) => match doubt {
            Doubt::Unproven(error) => Ok(HandleLocation::Unproven(error)),
            Doubt::Failed(error) => Err(error.into()),
        },
    }
}

//! One node at a time writes a volume's LUKS header.
//!
//! cryptsetup writes through the node's mapping, which the takeover of a lock does not fence. So the
//! writer names its node on the image, and nobody follows it until that node has lost its clients.

use crate::error::{Result, bail};
use crate::store::VolumeImage;
use crate::store::locks::{LockedName, LuksFormatLock};
use crate::store::nodes::{attachments, fencing};

/// What to do about another node that has begun and not finished.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Predecessor {
    /// It was making the header, so no workload has the volume there.
    Fence,
    /// It was changing a key, under a running workload.
    Refuse,
}

/// A lock under which a node may write the header.
pub trait HeaderLock {
    const PREDECESSOR: Predecessor;
}

impl HeaderLock for LuksFormatLock {
    const PREDECESSOR: Predecessor = Predecessor::Fence;
}

/// A key rotation holds the lock on the volume's name.
impl HeaderLock for LockedName {
    const PREDECESSOR: Predecessor = Predecessor::Refuse;
}

/// Runs `write` while the image names this node as the writer of its header. The lock must have been taken through the
/// Ceph connection of `image`, and the node's staging directory must be locked.
pub fn with_header<L: HeaderLock, T>(
    _lock: &L,
    image: &VolumeImage,
    node: &str,
    write: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let attachments = attachments::read(image)?;
    if L::PREDECESSOR == Predecessor::Fence {
        fencing::fence(image, &attachments, |_, client| {
            client.node != node && attachments.header_writer.as_ref() == Some(&client.node)
        })?;
    }
    attachments::update(image, |attachments| {
        if let Some(other) =
            attachments.header_writer.as_ref().filter(|other| *other != node && attachments.has_client_on(other))
        {
            bail!(
                Precondition,
                "node {other} has begun to change the LUKS header of {image}; repeat that there, or unstage it there"
            );
        }
        attachments.header_writer = Some(node.to_owned());
        Ok(())
    })?;
    let written = write();
    let ended = attachments::update(image, |attachments| {
        attachments.header_writer.take_if(|writer| writer == node);
        Ok(())
    });
    written.and_then(|value| ended.map(|_| value))
}

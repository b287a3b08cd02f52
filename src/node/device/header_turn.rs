//! One node at a time writes a volume's LUKS header.
//!
//! cryptsetup writes through the node's mapping, which the takeover of a lock does not fence. So the
//! writer names its node on the image, and nobody follows it until that node has lost its clients.

use crate::error::{Result, bail};
use crate::store::VolumeImage;
use crate::store::nodes::{attachments, fencing};

/// What to do about another node that has begun and not finished.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Predecessor {
    /// It was making the header, so no workload has the volume there.
    Fence,
    /// It was changing a key, under a running workload.
    Refuse,
}

/// Call it under a lock that was taken with the connection of `image`, and with the node's staging locked.
pub fn with_header<T>(
    image: &VolumeImage,
    node: &str,
    predecessor: Predecessor,
    write: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let attachments = attachments::read(image)?;
    if predecessor == Predecessor::Fence {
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

//! The EncryptionKeyRotation service.

use tonic::Request;

use super::AddonsNodeService;
use super::wire::encryptionkeyrotation::encryption_key_rotation_controller_server::EncryptionKeyRotationController;
use super::wire::encryptionkeyrotation::{EncryptionKeyRotateRequest, EncryptionKeyRotateResponse};
use crate::config::Secrets;
use crate::grpc::calls::Reply;
use crate::grpc::node;
use crate::node::{VolumeHandle, rotate_key};
use crate::params::VolumeContext;

#[tonic::async_trait]
impl EncryptionKeyRotationController for AddonsNodeService {
    async fn encryption_key_rotate(
        &self,
        request: Request<EncryptionKeyRotateRequest>,
    ) -> Reply<EncryptionKeyRotateResponse> {
        let plan = |wire: EncryptionKeyRotateRequest| {
            let handle = VolumeHandle::new(&wire.volume_id)?;
            let context = VolumeContext::parse(&wire.volume_id, wire.parameters)?;
            let chosen = if wire.encryption_key.is_empty() { None } else { Some(wire.encryption_key.into()) };
            let node = self.node.clone();
            let secrets = Secrets::from(wire.secrets);
            Ok(node::job("stage", handle, None, move |handle| {
                rotate_key(&node, handle, &context, chosen, &secrets)?;
                Ok(Default::default())
            }))
        };
        self.calls.serve("EncryptionKeyRotate", request, plan).await
    }
}

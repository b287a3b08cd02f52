//! The EncryptionKeyRotation service.

use tonic::Request;

use super::NodeService;
use super::wire::encryptionkeyrotation::encryption_key_rotation_controller_server::EncryptionKeyRotationController;
use super::wire::encryptionkeyrotation::{EncryptionKeyRotateRequest, EncryptionKeyRotateResponse};
use crate::config::Secrets;
use crate::grpc::calls::Reply;
use crate::grpc::node;
use crate::node::{Handle, rotate_key};
use crate::params::Context;

#[tonic::async_trait]
impl EncryptionKeyRotationController for NodeService {
    async fn encryption_key_rotate(
        &self,
        request: Request<EncryptionKeyRotateRequest>,
    ) -> Reply<EncryptionKeyRotateResponse> {
        let plan = |wire: EncryptionKeyRotateRequest| {
            let (handle, context) = (Handle::new(&wire.volume_id)?, Context::parse(&wire.volume_id, wire.parameters)?);
            let chosen = (!wire.encryption_key.is_empty()).then(|| wire.encryption_key.into());
            let (node, secrets) = (self.node.clone(), Secrets::from(wire.secrets));
            Ok(node::job("stage", handle, None, move |handle| {
                rotate_key(&node, handle, &context, chosen, &secrets).map(|()| Default::default())
            }))
        };
        self.calls.serve("EncryptionKeyRotate", request, plan).await
    }
}

//! The SnapshotMetadata service. A scan advances only as fast as its reader, and holds no thread
//! while it waits for it.

use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Status};

use super::calls::{Job, Reply};
use super::controller::Service;
use super::csi::snapshot_metadata_server::SnapshotMetadata;
use super::csi::{self, BlockMetadata};
use super::request::{existing, signed};
use crate::config::Secrets;
use crate::error::{Result, error};
use crate::id::SnapshotRef;
use crate::operations::{BlockScan, scan_blocks};

const MAX_EXTENTS_PER_MESSAGE: usize = 4096;
const STYLE: i32 = csi::BlockMetadataType::VariableLength as i32;

/// Makes a message from the volume's size and some extents.
type Wrap<T> = fn(i64, Vec<BlockMetadata>) -> T;

/// What a scan passes to its stream: a message, an error, or `None` to say that the scan is complete.
type Event<T> = Option<Result<T, Status>>;

struct ScanRequest {
    base: Option<SnapshotRef>,
    target: SnapshotRef,
    start: i64,
    max_results: i32,
    secrets: Secrets,
}

fn scan<T: Send + 'static>(service: &Service, request: ScanRequest, wrap: Wrap<T>) -> Result<Job<BoxStream<T>>> {
    let ScanRequest { base, target, start, max_results, secrets } = request;
    let most = usize::try_from(max_results).map_err(|_| error!(Invalid, "max_results must not be negative"))?;
    let most = if most == 0 { MAX_EXTENTS_PER_MESSAGE } else { most.min(MAX_EXTENTS_PER_MESSAGE) };
    Ok(service.query(target.to_string(), Some(&target.cluster().clone()), move |controller| {
        let (scan, (sender, receiver)) =
            (scan_blocks(controller, base.as_ref(), &target, start, &secrets)?, mpsc::channel(2));
        tokio::spawn(async move {
            if let Err(error) = stream(scan, most, wrap, &sender).await {
                tracing::warn!("the scan of {target} failed: {error}");
                drop(sender.send(Some(Err(error.into()))).await);
            }
        });
        Ok(until_complete(receiver))
    }))
}

/// The stream ends with OK only if the scan says that it is complete, and not because the scan's task has been dropped.
fn until_complete<T: Send + 'static>(receiver: mpsc::Receiver<Event<T>>) -> BoxStream<T> {
    let interrupted = Status::from(error!(Unavailable, "the scan was interrupted; retry"));
    let events = ReceiverStream::new(receiver).chain(tokio_stream::once(Some(Err(interrupted))));
    Box::pin(events.map_while(|event| event))
}

async fn stream<T>(mut scan: BlockScan, most: usize, wrap: Wrap<T>, sender: &mpsc::Sender<Event<T>>) -> Result<()> {
    let (size, mut sent_any) = (signed(scan.size()), false);
    while !sender.is_closed() {
        // The scan is dropped on the blocking thread when it ends, since that closes images.
        let advanced =
            spawn_blocking(move || Result::<_>::Ok(scan.next_window()?.map(|extents| (extents, scan)))).await;
        let Some((extents, rest)) = advanced.map_err(|_| error!(Internal, "the scan panicked"))?? else { break };
        scan = rest;
        for batch in extents.chunks(most) {
            let blocks = batch.iter().map(|extent| BlockMetadata {
                byte_offset: signed(extent.start),
                size_bytes: signed(extent.end - extent.start),
            });
            sent_any |= sender.send(Some(Ok(wrap(size, blocks.collect())))).await.is_ok();
        }
    }
    // The reader learns the size from it.
    if !sent_any {
        drop(sender.send(Some(Ok(wrap(size, Vec::new())))).await);
    }
    drop(sender.send(None).await);
    Ok(())
}

#[tonic::async_trait]
impl SnapshotMetadata for Service {
    async fn get_metadata_allocated(
        &self,
        request: Request<csi::GetMetadataAllocatedRequest>,
    ) -> Reply<BoxStream<csi::GetMetadataAllocatedResponse>> {
        let plan = |wire: csi::GetMetadataAllocatedRequest| {
            let target = existing("snapshot_id", &wire.snapshot_id, SnapshotRef::parse)?;
            let request = ScanRequest {
                base: None,
                target,
                start: wire.starting_offset,
                max_results: wire.max_results,
                secrets: wire.secrets.into(),
            };
            scan(self, request, |volume_capacity_bytes, block_metadata| csi::GetMetadataAllocatedResponse {
                block_metadata_type: STYLE,
                volume_capacity_bytes,
                block_metadata,
            })
        };
        self.calls.serve("GetMetadataAllocated", request, plan).await
    }

    async fn get_metadata_delta(
        &self,
        request: Request<csi::GetMetadataDeltaRequest>,
    ) -> Reply<BoxStream<csi::GetMetadataDeltaResponse>> {
        let plan = |wire: csi::GetMetadataDeltaRequest| {
            let base = Some(existing("base_snapshot_id", &wire.base_snapshot_id, SnapshotRef::parse)?);
            let target = existing("target_snapshot_id", &wire.target_snapshot_id, SnapshotRef::parse)?;
            let request = ScanRequest {
                base,
                target,
                start: wire.starting_offset,
                max_results: wire.max_results,
                secrets: wire.secrets.into(),
            };
            scan(self, request, |volume_capacity_bytes, block_metadata| csi::GetMetadataDeltaResponse {
                block_metadata_type: STYLE,
                volume_capacity_bytes,
                block_metadata,
            })
        };
        self.calls.serve("GetMetadataDelta", request, plan).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stream_ends_with_an_error_unless_its_scan_has_completed() {
        for (events, expected) in [(vec![Some(Ok(1)), None], vec![true]), (vec![Some(Ok(1))], vec![true, false])] {
            let (sender, receiver) = mpsc::channel(2);
            for event in events {
                sender.send(event).await.unwrap();
            }
            drop(sender);
            let outcomes: Vec<bool> = until_complete(receiver).map(|message| message.is_ok()).collect().await;
            assert_eq!(outcomes, expected);
        }
    }
}

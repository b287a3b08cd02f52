//! A block stream or a copy is complete or fails, whatever happens to its snapshot while it is being read.

use std::fs;

use rustix::process::Signal;
use serde_json::json;
use tokio::runtime::Runtime;
use tonic::Streaming;
use tonic::transport::Endpoint;

use crate::support::csi::snapshot_metadata_client::SnapshotMetadataClient;
use crate::support::csi::*;
use crate::support::*;

/// The extents are so far apart that the driver asks Ceph for each of them separately.
const SPACING: i64 = 64 * MIB;
const EXTENTS: i64 = 24;

enum Messages {
    Allocated(Streaming<GetMetadataAllocatedResponse>),
    Delta(Streaming<GetMetadataDeltaResponse>),
}

/// A client that has read the first message of a stream. Its flow control window is so small that the scan waits for it.
struct SlowReader {
    messages: Messages,
    offsets: Vec<i64>,
    runtime: Runtime,
}

impl SlowReader {
    fn start(driver: &Driver, base: Option<&str>, target: &str) -> Self {
        let runtime = Runtime::new().unwrap();
        let messages = runtime.block_on(async {
            let endpoint = Endpoint::from_shared(format!("unix://{}", driver.socket.display())).unwrap();
            let channel = endpoint.initial_stream_window_size(16).connect().await.unwrap();
            let mut client = SnapshotMetadataClient::new(channel);
            let Some(base) = base else {
                let request = GetMetadataAllocatedRequest { snapshot_id: target.to_owned(), ..Default::default() };
                return Messages::Allocated(client.get_metadata_allocated(request).await.unwrap().into_inner());
            };
            let request = GetMetadataDeltaRequest {
                base_snapshot_id: base.to_owned(),
                target_snapshot_id: target.to_owned(),
                ..Default::default()
            };
            Messages::Delta(client.get_metadata_delta(request).await.unwrap().into_inner())
        });
        let mut reader = Self { messages, offsets: Vec::new(), runtime };
        assert!(reader.read_message().unwrap());
        reader
    }

    /// Reads one message. Returns false at the end of the stream.
    fn read_message(&mut self) -> Answer<bool> {
        let blocks = match &mut self.messages {
            Messages::Allocated(stream) => self.runtime.block_on(stream.message())?.map(|it| it.block_metadata),
            Messages::Delta(stream) => self.runtime.block_on(stream.message())?.map(|it| it.block_metadata),
        };
        let Some(blocks) = blocks else { return Ok(false) };
        self.offsets.extend(blocks.iter().map(|block| block.byte_offset));
        Ok(true)
    }

    /// Reads the rest of the stream and returns its status code. Whatever has arrived must be correct, and a stream
    /// that ends with OK must be complete.
    #[track_caller]
    fn finish(mut self) -> Code {
        let code = loop {
            match self.read_message() {
                Ok(true) => {}
                Ok(false) => break Code::Ok,
                Err(status) => break status.code(),
            }
        };
        let expected = Vec::from_iter((0..EXTENTS).map(|index| index * SPACING));
        assert!(expected.starts_with(&self.offsets), "the stream has skipped extents: {:?}", self.offsets);
        assert!(code != Code::Ok || self.offsets == expected, "the stream ended with OK after {:?}", self.offsets);
        code
    }
}

fn write_extents(lab: &Lab, id: &str, byte: u8) {
    let mut diff = b"rbd diff v1\n".to_vec();
    for index in 0..EXTENTS {
        diff.push(b'w');
        diff.extend((index * SPACING).to_le_bytes());
        diff.extend(4096_i64.to_le_bytes());
        diff.extend([byte; 4096]);
    }
    diff.push(b'e');
    fs::write(lab.path("diff"), diff).unwrap();
    lab.sh(&format!("rbd import-diff --no-progress {:?} {}", lab.path("diff"), lab.spec(id)));
}

fn sparse_volume(lab: &Lab, driver: &Driver, name: &str) -> String {
    let features = [("imageFeatures", "layering,exclusive-lock,object-map,fast-diff")];
    driver.new_volume(lab.request(name, EXTENTS * SPACING, &features))
}

/// Returns the volume, an empty snapshot and a snapshot with data. The volume has been overwritten since.
fn volume_with_snapshots(lab: &Lab, driver: &Driver) -> [String; 3] {
    let id = sparse_volume(lab, driver, "v");
    let base = driver.snapshot("base", &id).unwrap();
    write_extents(lab, &id, 1);
    let target = driver.snapshot("target", &id).unwrap();
    write_extents(lab, &id, 2);
    [id, base, target]
}

fn both_streams(driver: &Driver, base: &str, target: &str) -> [SlowReader; 2] {
    [SlowReader::start(driver, None, target), SlowReader::start(driver, Some(base), target)]
}

/// Returns a clone, its parent and its grandparent. All data is in the grandparent.
fn three_generations(lab: &Lab, driver: &Driver) -> [String; 3] {
    let grandparent = sparse_volume(lab, driver, "grandparent");
    write_extents(lab, &grandparent, 1);
    let parent = driver.new_volume(lab.copy_request("parent", 0, &grandparent));
    [driver.new_volume(lab.copy_request("clone", 0, &parent)), parent, grandparent]
}

fn flatten_by_hand_and_purge(lab: &Lab, driver: &Driver, parent: &str, grandparent: &str) {
    lab.sh(&format!("rbd flatten --no-progress {}", lab.spec(parent)));
    retry(|| driver.delete(grandparent));
    eventually("the grandparent is purged", || lab.sh(&format!("rbd trash ls {}", lab.pool)).is_empty());
}

#[test]
fn a_block_metadata_stream_fails_if_its_volume_is_moved() {
    let lab = Lab::new();
    let (driver, new) = (lab.driver(), lab.new_pool("new"));
    let [id, base, target] = volume_with_snapshots(&lab, &driver);
    let readers = both_streams(&driver, &base, &target);
    lab.ask(&["move", &id, "--pool", &new]);
    lab.assert_pool_empties();
    assert_eq!(readers.map(SlowReader::finish), [Code::Aborted; 2]);
    assert_eq!(both_streams(&driver, &base, &target).map(SlowReader::finish), [Code::Ok; 2]);
}

#[test]
fn a_block_metadata_stream_outlives_its_volume_and_fails_if_a_snapshot_is_deleted_or_purged() {
    let lab = Lab::new();
    let driver = lab.driver();
    let [id, base, target] = volume_with_snapshots(&lab, &driver);
    let [during_volume_delete, during_base_delete, during_purge] =
        [(); 3].map(|()| both_streams(&driver, &base, &target));

    driver.delete(&id).unwrap();
    let read_record = format!("rbd ls {0} | xargs -I% rbd image-meta get {0}/% rbd-csi/volume", lab.pool);
    eventually("the deleted volume's own data is freed", || lab.sh(&read_record).contains("trimmed"));
    assert_eq!(during_volume_delete.map(SlowReader::finish), [Code::Ok; 2]);

    retry(|| driver.delete_snapshot(&base));
    assert_eq!(during_base_delete.map(SlowReader::finish), [Code::Ok, Code::NotFound]);

    retry(|| driver.delete_snapshot(&target));
    lab.assert_pool_empties();
    assert_eq!(during_purge.map(SlowReader::finish), [Code::NotFound; 2]);
}

#[test]
fn a_block_metadata_stream_fails_if_its_volume_or_an_ancestor_is_flattened() {
    let lab = Lab::new();
    let driver = lab.driver();
    let [clone, parent, grandparent] = three_generations(&lab, &driver);
    let base = driver.snapshot("base", &clone).unwrap();
    let reader = SlowReader::start(&driver, None, &base);
    flatten_by_hand_and_purge(&lab, &driver, &parent, &grandparent);
    assert_eq!(reader.finish(), Code::Aborted);

    write_extents(&lab, &clone, 2);
    let target = driver.snapshot("target", &clone).unwrap();
    let readers = both_streams(&driver, &base, &target);
    lab.ask_until_done(&["flatten", &clone]);
    assert_eq!(readers.map(SlowReader::finish), [Code::Aborted; 2]);
    assert_eq!(both_streams(&driver, &base, &target).map(SlowReader::finish), [Code::Ok; 2]);
}

#[test]
fn a_copy_to_another_cluster_is_whole_if_an_ancestor_is_flattened_meanwhile() {
    let (lab, far) = (Lab::new(), Lab::alone(&[]));
    lab.write_config(&json!([entry("east", &lab.cluster), entry("west", &far.cluster)]));
    lab.write_credentials("west", &far.cluster);
    let driver = lab.driver();
    let [clone, parent, grandparent] = three_generations(&lab, &driver);
    let mut request = lab.copy_request("copy", 0, &driver.snapshot("s", &clone).unwrap());
    request.parameters = strings(&[("clusterID", "west"), ("pool", "rbd")]);

    let copier = lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", "restore.copy_at_128"));
    let copy = std::thread::scope(|scope| {
        let copying = scope.spawn(|| retry(|| copier.create(request.clone())));
        eventually("the copy pauses", || copier.is_paused());
        flatten_by_hand_and_purge(&lab, &driver, &parent, &grandparent);
        copier.signal(Signal::CONT);
        copying.join().unwrap().volume_id
    });
    let allocated = |lab: &Lab, id: &str| lab.sh(&format!("rbd export-diff --no-progress {} - | md5sum", lab.spec(id)));
    assert_eq!(allocated(&far, &copy), allocated(&lab, &parent));
}

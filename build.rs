//! Compiles `proto/` in pure Rust, so that no `protoc` is needed.

use std::error::Error;

const SERVICES: [&str; 5] = ["identity", "controller", "node", "group_controller", "snapshot_metadata"];
const ADDONS: [&str; 6] = ["identity", "replication", "volumegroup", "fence", "reclaimspace", "encryptionkeyrotation"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = SERVICES.map(|service| format!("csi/v1/{service}.proto"));
    let descriptors =
        protox::compile([&files[..], &ADDONS.map(|service| format!("addons/{service}.proto"))].concat(), ["proto"])?;

    // A derived `Debug` would print keys, so messages that carry them get none.
    let with_secrets: Vec<String> = descriptors
        .file
        .iter()
        .flat_map(|file| file.message_type.iter().map(move |message| (file, message)))
        .filter(|(_, message)| message.field.iter().any(|field| field.name() == "secrets"))
        .map(|(file, message)| format!(".{}.{}", file.package(), message.name()))
        .collect();

    tonic_prost_build::configure()
        .skip_debug(with_secrets)
        .btree_map(".")
        .generate_default_stubs(true)
        .compile_fds(descriptors)?;
    Ok(())
}

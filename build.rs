//! Compiles `proto/` in pure Rust, so that no `protoc` is needed, and finds the commit for `--version`.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

const SERVICES: [&str; 5] = ["identity", "controller", "node", "group_controller", "snapshot_metadata"];
const ADDONS: [&str; 6] = ["identity", "replication", "volumegroup", "fence", "reclaimspace", "encryptionkeyrotation"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-env-changed=RBD_CSI_COMMIT");
    let given = env::var("RBD_CSI_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(packaged_commit).or_else(checked_out_commit);
    println!("cargo::rustc-env=BUILD_COMMIT={}", commit.as_deref().unwrap_or("unknown"));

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

/// `cargo package` leaves this file.
fn packaged_commit() -> Option<String> {
    let info: serde_json::Value = serde_json::from_slice(&fs::read(".cargo_vcs_info.json").ok()?).ok()?;
    Some(info["git"]["sha1"].as_str()?.to_owned())
}

fn checked_out_commit() -> Option<String> {
    let git = |arguments: &[&str]| {
        let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
    };
    // A copy of the source may lie in somebody else's repository.
    let log = Path::new(".git").exists().then(|| git(&["rev-parse", "--git-path", "logs/HEAD"]))??;
    if Path::new(&log).exists() {
        println!("cargo::rerun-if-changed={log}");
    }
    git(&["rev-parse", "HEAD"])
}

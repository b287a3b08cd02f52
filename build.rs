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
    println!("cargo::rustc-env=BUILD_COMMIT={}", commit());

    let mut files = Vec::new();
    for service in SERVICES {
        files.push(format!("csi/v1/{service}.proto"));
    }
    for service in ADDONS {
        files.push(format!("addons/{service}.proto"));
    }
    let descriptors = protox::compile(files, ["proto"])?;

    // A derived `Debug` would print keys, so a message that has secrets does not derive `Debug`.
    let mut with_secrets = Vec::new();
    for file in &descriptors.file {
        for message in &file.message_type {
            if message.field.iter().any(|field| field.name() == "secrets") {
                with_secrets.push(format!(".{}.{}", file.package(), message.name()));
            }
        }
    }

    tonic_prost_build::configure()
        .skip_debug(with_secrets)
        .btree_map(".")
        .generate_default_stubs(true)
        .compile_fds(descriptors)?;
    Ok(())
}

/// Returns the commit that is being built, from the first source that knows it.
fn commit() -> String {
    if let Ok(commit) = env::var("RBD_CSI_COMMIT")
        && !commit.is_empty()
    {
        return commit;
    }
    if let Some(commit) = packaged_commit() {
        return commit;
    }
    checked_out_commit().unwrap_or_else(|| "unknown".to_owned())
}

/// Reads the commit from the file that `cargo package` adds to a package.
fn packaged_commit() -> Option<String> {
    let info: serde_json::Value = serde_json::from_slice(&fs::read(".cargo_vcs_info.json").ok()?).ok()?;
    Some(info["git"]["sha1"].as_str()?.to_owned())
}

fn checked_out_commit() -> Option<String> {
    // Without this check, a copy of the source inside another repository would report that repository's commit.
    if !Path::new(".git").exists() {
        return None;
    }
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    if Path::new(&log).exists() {
        println!("cargo::rerun-if-changed={log}");
    }
    git(&["rev-parse", "HEAD"])
}

/// Runs git and returns its output, or `None` if git fails.
fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    if !output.status.success() {
        return None;
    }
    let text = String::from_utf8(output.stdout).ok()?;
    Some(text.trim().to_owned())
}

//! The operations that a run consists of.
//!
//! An operation chooses its subjects from the model, or makes them. So a run needs no luck to reach an operation: it
//! shuffles a deck that holds all of them.

use super::backups::Name;
use super::expected::Class;
use super::run::Run;
use super::subjects::RETAINED;

pub struct Operation {
    pub name: &'static str,
    /// How many times the deck holds it.
    pub copies: usize,
    pub apply: fn(&mut Run),
}

const fn operation(copies: usize, name: &'static str, apply: fn(&mut Run)) -> Operation {
    Operation { name, copies, apply }
}

/// The calls that an orchestrator sends every day.
pub const CALLS: &[Operation] = &[
    operation(2, "create", |run| {
        let class = run.any_class();
        run.create(class);
    }),
    operation(2, "clone", |run| {
        let source = run.clonable_volume();
        run.clone_volume(source);
    }),
    operation(3, "restore", |run| {
        let snapshot = run.any_snapshot();
        run.restore(snapshot);
    }),
    operation(4, "write", |run| {
        let volume = run.any_volume();
        run.write(volume);
    }),
    operation(2, "grow", |run| {
        let volume = run.any_volume();
        run.grow(volume);
    }),
    operation(3, "take a snapshot", |run| {
        let volume = run.any_volume();
        run.snapshot(volume);
    }),
    operation(1, "delete a snapshot", |run| {
        let snapshot = run.any_snapshot();
        run.delete_snapshot(snapshot);
    }),
    operation(3, "delete", |run| {
        let volume = run.any_volume();
        run.delete(volume);
    }),
];

pub const OTHERS: &[Operation] = &[
    operation(2, "write through a node", Run::write_through_node),
    operation(2, "scan changed blocks", Run::scan_changed_blocks),
    operation(2, "repeat old deletes", Run::repeat_old_deletes),
    operation(1, "flatten", Run::flatten),
    operation(1, "restore by copying", |run| {
        let snapshot = run.unclonable_snapshot(true);
        run.restore(snapshot);
    }),
    operation(1, "create after a kill", Run::create_after_kill),
    operation(1, "create after an outage of Vault", Run::create_after_vault_outage),
    operation(1, "resume a killed copy", Run::resume_killed_copy),
    operation(1, "delete the source of a killed copy", Run::lose_source_of_killed_copy),
    operation(1, "delete after a kill", Run::delete_after_kill),
    operation(1, "refuse a delete", |run| {
        let volume = run.volume_like(Class::default(), false);
        run.refuse_delete(volume);
    }),
    operation(1, "undelete from the trash", |run| {
        let volume = run.retained_volume(false, false);
        run.undelete(volume);
    }),
    operation(1, "undelete a tombstone", |run| {
        let volume = run.retained_volume(true, false);
        run.undelete(volume);
    }),
    operation(1, "purge an encrypted volume", |run| {
        let volume = run.retained_volume(false, true);
        run.purge(volume);
    }),
    operation(1, "purge a tombstone", |run| {
        let volume = run.retained_volume(true, false);
        run.purge(volume);
    }),
    operation(1, "purge a reverted volume", Run::purge_reverted_volume),
    operation(1, "purge after a kill", Run::purge_after_kill),
    operation(1, "revert", |run| _ = run.revert()),
    operation(1, "undo a revert", Run::undo_revert),
    operation(1, "forget reverts", Run::forget_reverts_of_any_volume),
    operation(1, "resume a killed revert", Run::resume_killed_revert),
    operation(1, "delete a half reverted volume", |run| run.delete_half_reverted_volume(Class::default())),
    operation(1, "undelete a half reverted volume", |run| run.delete_half_reverted_volume(RETAINED)),
    operation(3, "move", |run| {
        let volume = run.any_volume();
        run.move_volume(volume);
    }),
    operation(1, "move a tombstone", |run| run.move_tombstone(Class::default())),
    operation(1, "move a retained tombstone", |run| run.move_tombstone(RETAINED)),
    operation(2, "leave the copy of a move", |run| {
        let volume = run.any_volume();
        run.leave_copy(volume);
    }),
    operation(1, "finish a move", |run| {
        let volume = run.volume_with_copy();
        run.finish_move(volume);
    }),
    operation(1, "cancel a move", |run| {
        let volume = run.any_volume();
        run.leave_copy(volume);
        run.cancel_move(volume);
    }),
    operation(1, "move a volume whose delete was killed", Run::move_half_deleted_volume),
    operation(1, "delete a volume that has a copy", |run| {
        let volume = run.volume_with_copy();
        run.delete(volume);
    }),
    operation(1, "resume a move that was killed before its cutover", |run| {
        let volume = run.kill_move_before_cutover();
        run.finish_move(volume);
    }),
    operation(1, "cancel a move that was killed before its cutover", |run| {
        let volume = run.kill_move_before_cutover();
        run.cancel_move(volume);
    }),
    operation(1, "kill a move during its cutover", Run::kill_move_during_cutover),
    operation(2, "export", |run| _ = run.export_any_volume()),
    operation(1, "import a backup with a new ID", Run::import_with_new_id),
    operation(1, "restore a backup beside its volume", Run::restore_beside_original),
    operation(1, "import a backup with its old ID", |run| run.import_with_old_id(Name::OfVolume)),
    operation(1, "import a renamed backup with its old ID", |run| run.import_with_old_id(Name::New)),
    operation(1, "import a backup of a half reverted volume", Run::import_half_reverted_backup),
    operation(1, "undo an import", Run::undo_import),
    operation(1, "adopt a volume and a snapshot of ceph-csi's", |run| {
        let snapshot = run.ceph_csi_snapshot();
        run.check();
        run.adopt(run.model[snapshot].volume);
    }),
    operation(1, "let ceph-csi take a snapshot", |run| _ = run.ceph_csi_snapshot()),
    operation(1, "move a volume and a snapshot of ceph-csi's", |run| {
        let snapshot = run.ceph_csi_snapshot();
        run.move_volume(run.model[snapshot].volume);
    }),
    operation(1, "delete a clone of ceph-csi's", |run| {
        let clone = run.ceph_csi_clone();
        run.delete(clone);
    }),
    operation(1, "hand back a volume", |run| {
        let volume = run.volume_for_hand_back(false);
        run.hand_back(volume);
    }),
    operation(1, "hand back an encrypted volume", |run| {
        let volume = run.volume_for_hand_back(true);
        run.hand_back(volume);
    }),
    operation(1, "hand back a tombstone", Run::hand_back_tombstone),
    operation(2, "rename a pool", Run::rename_pool),
    operation(1, "empty a pool, delete it and make it again", Run::replace_pool),
];

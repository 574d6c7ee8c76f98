//! The first process of a sandbox. It runs the trainer's commands there, and ends them all.
//!
//! Requests come on stdin and replies go to stdout, so nothing else in the sandbox can make or
//! forge one. The end of stdin, even by the trainer's death, is the end of the sandbox. It uses
//! only the standard library, so that `build.rs` can make one small static program of it.

mod children;
mod command;
#[path = "../src/shared/files.rs"]
mod files;
mod folders;
mod limits;
#[path = "../src/shared/messages.rs"]
mod messages;
mod relay;
mod system;
mod user;

use std::io::{Error, Result, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use self::messages::{Reply, Request, Start};

fn main() -> Result<()> {
    system::become_init()?;
    let (id, Request::Start(start)) = Request::decode(std::io::stdin())? else {
        return Err(Error::other("the first request must start the sandbox"));
    };
    let start = Arc::new(start);
    reply(id, begin(&start));

    while let Ok((id, request)) = Request::decode(std::io::stdin()) {
        let start = Arc::clone(&start);
        if let Err(error) = system::spawn(move || reply(id, answer(request, &start))) {
            reply(id, Err(error));
        }
    }

    children::end_all(Duration::ZERO);
    // Otherwise the trainer might not be allowed to remove what another user has made.
    folders::give_back(Path::new(&start.shared))
}

fn begin(start: &Arc<Start>) -> Result<Reply> {
    std::fs::create_dir_all(&start.workdir)?;
    folders::note_start(Path::new(&start.shared))?;
    system::spawn(children::reap)?;
    limits::watch(Arc::clone(start))?;
    let mut reply = Reply::default();
    if !start.gate.is_empty() {
        reply.port = relay::listen(start.gate.clone())?.into();
    }
    Ok(reply)
}

fn answer(request: Request, start: &Start) -> Result<Reply> {
    match request {
        Request::Start(_) => return Err(Error::other("the sandbox has started already")),
        Request::Run(run) => return command::run(run, start),
        Request::Read { path, max_bytes } => return folders::read(Path::new(&path), max_bytes),
        Request::EndAll { grace_ms } => {
            if !children::end_all(Duration::from_millis(grace_ms)) {
                return Err(Error::other("a process outlasts SIGKILL"));
            }
        }
        Request::Copy { from, to, user } => folders::copy(Path::new(&from), Path::new(&to), &user)?,
        Request::Clear { path } => folders::clear(Path::new(&path))?,
        Request::Unlink { folders } => folders::unlink(&start.writable_folders, &folders)?,
        Request::Restore => folders::restore(Path::new(&start.workdir))?,
        Request::HandOver => {
            folders::hand_over(Path::new(&start.workdir), Path::new(&start.shared))?
        }
    }
    Ok(Reply::default())
}

fn reply(id: u64, outcome: Result<Reply>) {
    let reply = outcome.unwrap_or_else(|error| Reply {
        error: error.to_string(),
        ..Reply::default()
    });
    let mut stdout = std::io::stdout().lock();
    // If the trainer is gone, stdin ends too.
    let _ = stdout.write_all(&reply.encode(id));
    let _ = stdout.flush();
}

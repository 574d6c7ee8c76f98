//! Links the command to libtorch, if it has the local backend.

#[path = "backend-tch/link.rs"]
mod link;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if cfg!(feature = "local") {
        link::libtorch();
    }
}

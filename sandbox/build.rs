//! Builds the program that is the first process of each sandbox, which the library then holds.

use std::env::var;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=init");
    println!("cargo::rerun-if-changed=src/shared");
    println!("cargo::rustc-check-cfg=cfg(static_init)");

    let mut rustc = Command::new(var("RUSTC")?);
    rustc
        .args([
            "init/main.rs",
            "--edition=2024",
            "--target",
            &var("TARGET")?,
        ])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols"])
        .args(["-o", &format!("{}/init", var("OUT_DIR")?)]);
    if let Ok(linker) = var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }

    // Only a static program runs in every image. Without a static libc, all but containers work.
    let mut statically = Command::new(rustc.get_program());
    statically
        .args(rustc.get_args())
        .arg("-Ctarget-feature=+crt-static");
    if statically.output()?.status.success() {
        println!("cargo::rustc-cfg=static_init");
    } else if !rustc.status()?.success() {
        return Err("cannot build the sandboxes' first process".into());
    }
    Ok(())
}

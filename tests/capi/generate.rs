// Generates on a second thread, with nothing but the standard library.
use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::ptr::{null, null_mut};

type Handle = *mut c_void;

#[link(name = "gpucore")]
extern "C" {
    fn gpucore_pick(request: *const c_char, out: *mut Handle) -> c_int;
    fn gpucore_llm_load(device: Handle, model: *const c_char, out: *mut Handle) -> c_int;
    fn gpucore_generate(llm: Handle, prompt: *const c_char, options: *const c_void, out: *mut Handle) -> c_int;
    fn gpucore_next_token(generation: Handle, text: *mut *const c_char) -> c_int;
    fn gpucore_generation_free(generation: Handle);
    fn gpucore_last_error() -> *const c_char;
}

fn check(code: c_int) -> Result<(), String> {
    match code {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(gpucore_last_error()) }.to_string_lossy().into_owned()),
    }
}

fn generate(model: &str, prompt: &str, tokens: usize) -> Result<String, String> {
    let [cpu, model, prompt] = ["cpu", model, prompt].map(|text| CString::new(text).unwrap());
    let (mut device, mut llm, mut generation, mut text) = (null_mut(), null_mut(), null_mut(), null());
    let mut reply = String::new();
    unsafe {
        check(gpucore_pick(cpu.as_ptr(), &mut device))?;
        check(gpucore_llm_load(device, model.as_ptr(), &mut llm))?;
        check(gpucore_generate(llm, prompt.as_ptr(), null(), &mut generation))?;
        for _ in 0..tokens {
            check(gpucore_next_token(generation, &mut text))?;
            if text.is_null() {
                break;
            }
            reply += CStr::from_ptr(text).to_str().unwrap();
        }
        gpucore_generation_free(generation);
    }
    Ok(reply)
}

fn main() {
    let model = std::env::var("LLM").unwrap();
    assert!(generate("./missing.gguf", "Once upon", 8).unwrap_err().starts_with("[GPU-E101]"));
    let reply = std::thread::spawn(move || generate(&model, "Once upon", 8)).join().unwrap();
    print!("{}", reply.unwrap());
}
